#!/usr/bin/env bash
# Writes and reads an artifact on s3://, served by SeaweedFS on 127.0.0.1. Needs micromamba, and TFX 1.16:
# TensorFlow's S3 file system comes from tensorflow-io, whose last release is for TensorFlow 2.16.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/servers.sh

weed=.tools/seaweedfs/bin/weed
[ -e $weed ] || micromamba create --yes --quiet --prefix "$PWD/.tools/seaweedfs" --channel conda-forge seaweedfs
.tools/uv/bin/uv pip install --quiet --python .venv --no-deps --target .tools/tensorflow-io tensorflow-io==0.37.1

rm -rf .tools/s3-data
mkdir .tools/s3-data
port=$(free_port)
ports=()
for part in master volume filer; do ports+=("-$part.port=$(free_port)" "-$part.port.grpc=$(free_port)"); done
export AWS_ACCESS_KEY_ID=test AWS_SECRET_ACCESS_KEY=test AWS_REGION=us-east-1 AWS_EC2_METADATA_DISABLED=true
serve "$port" .tools/s3.log $weed server -dir=.tools/s3-data -ip=127.0.0.1 -ip.bind=127.0.0.1 "${ports[@]}" \
  -master.telemetry=false -master.volumeSizeLimitMB=256 -volume.preStopSeconds=0 -s3 -s3.port="$port" -s3.port.grpc="$(free_port)"
echo "s3.bucket.create -name bucket" | $weed shell "-master=127.0.0.1:${ports[0]#*=}.${ports[1]#*=}"

# Without this, tensorflow-io returns the server's error page as data after a seek.
export S3_DISABLE_MULTI_PART_DOWNLOAD=1
# tensorflow-io's AWS client aborts when Python shuts down, so the process skips that.
S3_ENDPOINT=http://127.0.0.1:$port PYTHONPATH=.tools/tensorflow-io .venv/bin/python -u -c \
  'import os, pytest; os._exit(pytest.main(["-m", "object_store", "tests/test_runners.py"]))'
