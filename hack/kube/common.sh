# Sourced by the scripts beside it. tests/rig/kube.py starts them, in the cluster's state folder.
set -euo pipefail
HERE=$(dirname "${BASH_SOURCE[0]}")
HUB=10.200.0.1

# wait_for COMMAND...: until it succeeds, for three minutes at most.
wait_for() {
  local end=$((SECONDS + 180))
  until "$@" >/dev/null 2>&1; do
    [ $SECONDS -lt $end ] || { echo "timed out: $*" >&2; exit 1; }
    sleep .2
  done
}

# start NAME COMMAND...: in the background, with a log of its own.
start() {
  local name=$1; shift
  "$@" >"log/$name.log" 2>&1 &
}
