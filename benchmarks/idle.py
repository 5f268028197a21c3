"""Bytes a day that an edge and a device with --stay spend between two runs. Takes 21 minutes, and needs root."""

import time

from benchmarks.sites import sites
from fedtier.link.grpc.frames import SLOWEST_BEAT

DAY = 86_400
SETTLING = 4 * SLOWEST_BEAT + 10  # a pause between heartbeats is a quarter of the idle time, up to the slowest


def main() -> None:
    with sites({"server.rounds": 1}, devices=1, link={}) as fleet:
        fleet.start_staying()
        fleet.finish("server")
        time.sleep(SETTLING)
        before = {name: link.traffic() for name, link in fleet.links.items()}
        time.sleep(SLOWEST_BEAT)  # one whole period of the heartbeat
        for name, what in (("device-0", "connected to its edge"), ("edge-0", "dialling a server that has exited")):
            after = fleet.links[name].traffic()
            up, down = after.up - before[name].up, after.down - before[name].down
            daily = (up + down) * DAY / SLOWEST_BEAT / 1e3
            print(f"{name}, {what}: {up} bytes up and {down} down in {SLOWEST_BEAT:.0f} s, or {daily:.0f} kB a day")


if __name__ == "__main__":
    main()
