"""The sections of reproduce.py."""
