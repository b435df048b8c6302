"""cuwake's plugins for model servers."""
