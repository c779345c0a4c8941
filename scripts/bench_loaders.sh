#!/usr/bin/env bash
# Runs benchmarks/loaders.py in .tools/loaders, an environment on top of the PyTorch of `make test-torch`.
set -euo pipefail
cd "$(dirname "$0")/.."

[ -e .tools/torch/bin/python ] || bash scripts/test_torch.sh
loaders=.tools/loaders
if [ ! -e $loaders/installed ]; then
  .tools/torch/bin/python -m venv --system-site-packages $loaders
  $loaders/bin/python -m pip install --quiet grain==0.2.18 boto3 lightning-utilities obstore requests tifffile
  # LitData asks for torchvision, which would replace PyTorch's CPU build, and which it needs only for images.
  $loaders/bin/python -m pip install --quiet --no-deps litdata==0.2.76
  touch $loaders/installed
fi
LITDATA_DISABLE_VERSION_CHECK=1 PYTHONPATH=component exec $loaders/bin/python -m benchmarks.run loaders
