#!/usr/bin/env bash
# usage: apt-from.sh SUITE ARGUMENTS...
# Runs apt-get on another Debian release, to download from it. Its state is private, so the host's stays as it is.
set -euo pipefail

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
# shellcheck disable=SC2016 # apt expands this, not the shell
archive=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
kind=$([ "$2" = source ] && echo deb-src || echo deb)
mkdir -p "$scratch/state/partial" "$scratch/none"
echo "$kind [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $archive $1 main" >"$scratch/other.list"
cat >"$scratch/apt.conf" <<CONF
Dir::Etc::SourceList "$scratch/other.list";
Dir::Etc::SourceParts "$scratch/none";
Dir::State::Lists "$scratch/state";
Dir::Cache "$scratch";
APT::Sandbox::User "root";
CONF
apt-get -qq -c "$scratch/apt.conf" update
apt-get -qq -c "$scratch/apt.conf" "${@:2}"
