#!/usr/bin/env bash
# Trains with the newest Keras on two JAX processes, in .tools/jax. TFX holds .venv to an older Keras, which does not
# shard its data by process. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

prefix=$PWD/.tools/jax
uv=.tools/uv/bin/uv
python=$(.venv/bin/python -c 'from scripts.environment import *; print(find_python(("3.12", "3.13")))')
[ -x "$prefix/bin/python" ] || "$uv" venv --quiet --no-project --python "$python" "$prefix"
# TensorFlow 2.22 cannot be imported with NumPy 2.6.
"$uv" pip install --quiet --python "$prefix" --requirement pyproject.toml \
  'keras>=3.16' 'numpy<2.6' jax scipy tensorflow-cpu pytest

# The suite's conftest.py and pytest options belong to the main environment.
PYTHONPATH=$PWD/component exec "$prefix/bin/python" -m pytest --noconftest -c /dev/null --rootdir . \
  -p no:cacheprovider tests/keras_processes.py "$@"
