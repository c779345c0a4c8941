#!/usr/bin/env bash
# Runs benchmarks/loaders.py in .tools/loaders, an environment on top of the PyTorch of `make test-torch`.
set -euo pipefail
cd "$(dirname "$0")/.."

bash scripts/test_torch.sh --collect-only -q > /dev/null
loaders=.tools/loaders
if [ ! -e $loaders/installed ]; then
  .tools/torch/bin/python -m venv --system-site-packages $loaders
  $loaders/bin/python -m pip install --quiet grain==0.2.18 litdata==0.2.76 \
    google-crc32c isal jinja2 pyarrow scipy tensorflow-metadata tqdm xxhash zstandard
  touch $loaders/installed
fi
LITDATA_DISABLE_VERSION_CHECK=1 PYTHONPATH=component exec $loaders/bin/python -m benchmarks.run loaders
