#!/usr/bin/env bash
# Compares ClassBalancer's output on a Beam job server, with LOOPBACK workers, to the local runner's.
# Usage: test_portable_runner.sh flink   (needs Java and Maven)
#        test_portable_runner.sh prism   (needs Go)
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/servers.sh

beam=$(.venv/bin/python -c 'import importlib.metadata as m; print(m.version("apache-beam"))')
port=$(free_port)

case $1 in
  flink)
    name=beam-runners-flink-1.20-job-server
    jar=.tools/$name-$beam.jar
    [ -e "$jar" ] || mvn --quiet --batch-mode dependency:copy "-Dartifact=org.apache.beam:$name:$beam" -DoutputDirectory=.tools
    # Flink's serialisers reach into these packages, which Java 17 closes.
    opens=(--add-opens=java.base/java.{lang,lang.invoke,lang.reflect,io,net,nio,util,util.concurrent}=ALL-UNNAMED)
    serve "$port" .tools/flink.log java "${opens[@]}" -jar "$jar" --flink-master='[local]' \
      --job-host=127.0.0.1 --job-port="$port" --artifact-port=0 --expansion-port=0
    ;;
  prism)
    folder=$PWD/.tools/prism-$beam
    [ -e "$folder/prism" ] || GOBIN=$folder go install "github.com/apache/beam/sdks/v2/go/cmd/prism@v$beam"
    serve "$port" .tools/prism.log "$folder/prism" --job_port="$port" --serve_http=false
    ;;
esac

BEAM_JOB_ENDPOINT=127.0.0.1:$port .venv/bin/pytest -m portable tests/test_runners.py
