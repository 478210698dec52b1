#!/usr/bin/env bash
# Installs the wheel outside the checkout, and runs the demo with no Ape, compiler or anvil in reach.
set -euo pipefail
bin=$(cd "$(dirname "$0")/../.venv/bin" && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

"$bin/uv" build --quiet --wheel --out-dir "$scratch" "$bin/../.."
cd "$scratch"
"$bin/uv" venv --quiet --python "$bin/python" env
"$bin/uv" pip install --quiet --python env/bin/python --constraint "$bin/../../requirements-dev.txt" ./*.whl
PATH="$scratch/env/bin" sledger demo >demo.log || { cat demo.log; exit 1; }
grep "inside this process" demo.log
