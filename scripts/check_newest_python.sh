#!/bin/sh
# Without Ray, fakedet must install and run on the newest Python, and --ray must say why it cannot.
set -eu
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
"$1" venv --quiet --python 3.15 "$scratch/venv"
# The locked scikit-image takes minutes to compile there, so take any with a wheel, even a preview.
grep -v '^scikit-image=' constraints.txt > "$scratch/constraints.txt"
"$1" pip install --quiet --python "$scratch/venv" --constraints "$scratch/constraints.txt" \
    --only-binary scikit-image --editable .
detector="python:$PWD/tests/detectors.py:Brightness"
cd "$scratch"
export FAKEDET_CACHE="$scratch/cache"
venv/bin/python -c 'import torch, transformers'
venv/bin/fakedet run --model "$detector" --shots 1 --lime-samples 32
venv/bin/fakedet sweep --model "$detector" --ray auto 2>&1 | grep 'no build for Python 3.15'
