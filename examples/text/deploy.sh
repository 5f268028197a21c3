#!/bin/sh
# Runs text.toml on this machine as real processes under mutual TLS: a server, its edges, and a device for each file
# in data/devices. The server listens on PORT, and the edges on the ports after it. Arguments go to the server.
set -eu
cd "$(dirname "$0")"
port=${PORT:-9000} edges=${EDGES:-2} devices=$(($(ls data/devices | wc -l))) nodes=
export OMP_NUM_THREADS=1  # the processes share this machine's cores
trap 'kill $nodes 2>/dev/null || true' EXIT
trap 'exit 130' INT TERM

fedtier enrol runs/fleet $(seq -f edge-%g 0 $((edges - 1))) --role edge --out runs/nodes
fedtier enrol runs/fleet $(seq -f device-%g 0 $((devices - 1))) --role client --out runs/nodes

for n in $(seq 0 $((edges - 1))); do
    fedtier edge text.toml --state "runs/nodes/edge-$n" --listen "127.0.0.1:$((port + 1 + n))" \
        --server "127.0.0.1:$port" &
    nodes="$nodes $!"
done
for n in $(seq 0 $((devices - 1))); do
    fedtier client text.toml --state "runs/nodes/device-$n" --edge "127.0.0.1:$((port + 1 + n * edges / devices))" \
        --data "data/devices/device-$n.csv" &
    nodes="$nodes $!"
done
fedtier server text.toml --fleet runs/fleet --out runs/deployed --listen "127.0.0.1:$port" \
    --set "topology.edges=$edges" --set "topology.devices=$devices" "$@"
wait
