#!/usr/bin/env bash
# Trains under PyTorch's CPU build, Lightning, Accelerate and Hugging Face's Trainer, which micromamba installs in
# .tools/torch. That environment has no TensorFlow, so the run also shows that the sampler needs none.
# Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

prefix=$PWD/.tools/torch
installed='import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, sys.argv[1:])))'
libraries=(lightning accelerate torchdata torchvision transformers datasets)
if ! "$prefix/bin/python" -c "$installed" "${libraries[@]}" 2> /dev/null; then
  micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
    python=3.12 'pytorch-cpu>=2.5,<3' "${libraries[@]}" pytest
fi
.tools/uv/bin/uv pip install --quiet --python "$prefix/bin/python" --requirement pyproject.toml

# The models are made from a config, so nothing is downloaded.
export HF_HUB_OFFLINE=1
# The suite's conftest.py and pytest options belong to the main environment.
PYTHONPATH=$PWD/component exec "$prefix/bin/python" -m pytest --noconftest -c /dev/null --rootdir . \
  -p no:cacheprovider tests/torch_*.py "$@"
