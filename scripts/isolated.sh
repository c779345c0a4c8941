#!/usr/bin/env bash
# Runs a command for at most an hour, in a network that has no way out and with a temporary folder of its own.
set -euo pipefail

TMPDIR=$(mktemp -d)
export TMPDIR
trap 'rm -rf "$TMPDIR"' EXIT

isolate=(unshare --net --mount)
[ "$(id -u)" = 0 ] || isolate+=(--map-root-user)
if "${isolate[@]}" ip link add bridge0 type bridge 2> /dev/null; then
  echo "This runs in network namespaces of its own."
  export TFX_BALANCE_TEST_NETWORK=own
  isolate+=(sh -c 'ip link set lo up && exec "$@"' sh)
else
  echo "Network namespaces are not allowed here, so this runs on the machine's loopback."
  isolate=()
fi
timeout --foreground 1h "${isolate[@]}" "$@"
