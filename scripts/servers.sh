# Sourced by the scripts that run a test against a server of their own on 127.0.0.1.

free_port() {
  .venv/bin/python -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])'
}

# serve PORT LOG COMMAND...: starts the command, waits for the port, and stops the command when the script ends.
serve() {
  local port=$1 log=$2
  shift 2
  "$@" > "$log" 2>&1 &
  server=$!
  trap 'kill "$server" 2> /dev/null; wait "$server" 2> /dev/null || true' EXIT
  for _ in $(seq 120); do
    if (: < "/dev/tcp/127.0.0.1/$port") 2> /dev/null; then return; fi
    kill -0 "$server" 2> /dev/null || break
    sleep 1
  done
  echo "The server did not start. See $log." >&2
  exit 1
}
