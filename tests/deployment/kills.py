"""A run in which nodes are killed and started again."""

import signal
import time

ROUNDS = 6
SETTINGS = {"preset": "default", "data.dirichlet": 0.3, "server.rounds": ROUNDS}


def run_with_kills(fleet, random, roles, longest_down):
    """Kill one node as the run starts, one in a round and one after the last, of the three `roles` in turn.

    Returns each (moment, name) at which a kill met a living process.
    """
    done = random.randrange(1, ROUNDS - 1)
    moments = {  # what to wait for, and the most seconds that pass after it
        "start": (lambda: True, 0.6),
        "round": (lambda: fleet.rounds() >= done, 0.15),
        "end": (lambda: fleet.rounds() == ROUNDS, 0.08),
    }
    kills = []
    fleet.start()
    for (moment, (reached, spread)), role in zip(moments.items(), roles, strict=True):
        name = random.choice([name for name in fleet.names if name.startswith(role)])
        fleet.until(reached)
        time.sleep(random.uniform(0, spread))
        fleet.kill(name)
        down = random.uniform(0, longest_down)
        if fleet.wait(name) == -signal.SIGKILL:
            kills.append((moment, name))
            time.sleep(down)
            fleet.start(name)
    fleet.finish(seconds=120)
    return kills


def models(fleet):
    """The different models that the server and the devices have ended with."""
    return {fleet.model(name) for name in ["server", *fleet.devices]}
