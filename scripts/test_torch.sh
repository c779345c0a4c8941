#!/usr/bin/env bash
# Trains with BalancedSampler under PyTorch's CPU build, which micromamba installs in .tools/torch. That
# environment has no TensorFlow, so the run also shows that the sampler needs none. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

prefix=$PWD/.tools/torch
if ! "$prefix/bin/python" -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("google_crc32c"))' 2> /dev/null; then
  micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
    python=3.12 'pytorch-cpu>=2.5,<3' numpy pytest pyarrow zstandard google-crc32c
fi

# The suite's conftest.py and pytest options belong to the main environment.
PYTHONPATH=$PWD/component exec "$prefix/bin/python" -m pytest --noconftest -c /dev/null --rootdir . \
  -p no:cacheprovider tests/torch_training.py tests/torch_batches.py "$@"
