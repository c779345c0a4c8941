#!/usr/bin/env bash
# Runs ClassBalancer on a Dask cluster with an S3 server, with and without faults. Needs Linux, iproute2 and
# micromamba. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

# The test's own network cannot reach conda-forge.
.venv/bin/python -c 'from scripts.object_stores import install_seaweedfs; install_seaweedfs()'

exec bash scripts/isolated.sh .venv/bin/python -m pytest -m cluster tests/writing/test_cluster.py "$@"
