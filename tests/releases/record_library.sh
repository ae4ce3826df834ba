#!/usr/bin/env bash
# Stores a library as a release built it, without the binary, and its manifests: record_library.sh CHECKOUT FOLDER
# It is that release's tests/zoo in a namespace of its own, with the release's headers and generated files.
set -euo pipefail
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
name=zoo_$(basename "$2" | tr . _)
git -C "$1" archive HEAD include tests/zoo | tar -x -C "$work"
sed -i "s/zoo/$name/g; s/ZOO/${name^^}/g" "$work"/tests/zoo/*.{c,yaml}
"$1/.venv/bin/python" -m ferrule build "$work/tests/zoo" -o "$work/built"
mkdir "$work/sources" && mv "$work"/tests/zoo/*.c "$work/sources"
tar -czf "$2/library.tar.gz" -C "$work" --owner=0 --group=0 --exclude='*.so' --exclude=compile_commands.json \
    --exclude=vec --exclude=simulated built include sources
git -C "$1" archive -o "$(realpath "$2")/manifests.tar.gz" HEAD 'ops/*.yaml' 'tests/zoo/*.yaml'
