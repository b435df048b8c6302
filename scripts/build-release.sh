#!/usr/bin/env bash
# usage: scripts/build-release.sh COMMIT FILE
# Builds the command of an earlier release from the git history, for the tests of upgrades.
set -euo pipefail
cd "$(dirname "$0")/.."

source=$PWD/target/source-$1
mkdir -p "$source"
git archive "$1" | tar -x -C "$source"
# In the same directory, so that the dependencies are compiled once.
cargo build --locked --manifest-path "$source/Cargo.toml" --target-dir target --config profile.dev.package.cuwake.opt-level=0
mv target/debug/cuwake "$2"
