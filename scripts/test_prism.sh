#!/usr/bin/env bash
# Compares ClassBalancer's output on Beam's Prism job server, with LOOPBACK workers, to the local runner's. Needs Go.
set -euo pipefail
cd "$(dirname "$0")/.."

beam=$(.venv/bin/python -c 'import importlib.metadata as m; print(m.version("apache-beam"))')
folder=$PWD/.tools/prism-$beam
[ -e "$folder/prism" ] || GOBIN=$folder go install "github.com/apache/beam/sdks/v2/go/cmd/prism@v$beam"

# Prism listens on every address that it finds.
PRISM=$folder/prism exec bash scripts/isolated.sh .venv/bin/python -m pytest -m portable tests/writing/test_runners.py "$@"
