#!/bin/sh
# Usage: supervise.sh COMMAND...
#
# Starts COMMAND again after a crash, such as a kill for lack of memory, up to ten times. Docker's `on-failure` would
# also restart a node that exits with status 1 or 2, where a model stays withheld and bad settings stay bad.
stopping=""
trap 'stopping=yes; kill "$node" 2> /dev/null' TERM INT

for _ in 0 1 2 3 4 5 6 7 8 9 10; do
  "$@" &
  node=$!
  wait "$node"
  status=$?
  if [ "$stopping" ]; then  # the signal has cut the wait short
    wait "$node"
    exit
  fi
  [ "$status" -gt 128 ] || break
done
exit "$status"
