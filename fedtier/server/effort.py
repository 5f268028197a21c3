"""For a costly model, the work on public rows follows the work of training."""

import math

from fedtier.common.config.settings import DEFAULT_STEPS, Client, Settings
from fedtier.common.model.cost import multiplications
from fedtier.common.model.model import Model
from fedtier.common.task.examples import Rows

COSTLY = 1 << 23  # multiplications a row, at which a second sample takes a core about a tenth of a second
FEWEST_ROWS = 32  # of the quick sample
TRAINED_PER_SCORED = 4  # rows that a device trains on, for each row of the quick sample
TRAINED_PER_TUNED = 32  # steps of a parent's devices, for each step of its fine-tuning


def rows_per_request(client: Client, device_rows: float) -> float:
    """That a device of so many rows trains on. `device_rows` is 0 if the server does not know them."""
    rows = (client.epochs or 0) * device_rows or (client.steps or DEFAULT_STEPS) * client.batch
    return min(rows, client.most_steps * client.batch) if client.epochs and client.most_steps else rows


def in_proportion(settings: Settings, model: Model, held: Rows, device_rows: float) -> Settings:
    """Choose `server.quick_sample`. If there is one, also lower what the user has left to the preset."""
    server, client, topology = settings.server, settings.client, settings.topology
    # A deployed server never learns how many rows the user's own clients have.
    trained, quick = rows_per_request(client, 0 if client.source else device_rows), server.quick_sample
    if not len(held) or (quick == "auto" and settings.privacy.is_on):  # noise and sums leave few updates to score
        quick = 0
    elif quick == "auto":
        quick = max(FEWEST_ROWS, round(trained / TRAINED_PER_SCORED))
        quick = quick if quick < server.sample and multiplications(model, held) > COSTLY else 0
    if not quick:
        return settings.with_values({"server.quick_sample": 0})
    steps = math.ceil(trained / client.batch)
    asked = max(1.0, topology.fraction * (topology.devices or 1) / (topology.edges or 1))
    lower = {
        "edge.steps": min(settings.edge.steps, int(asked * steps / TRAINED_PER_TUNED)),
        "server.shrink": False,  # a few rows would choose by chance
        "client.whiten": client.whiten and not model.has_batch_norm,  # beside which it gains little
    }
    chosen = {"server.quick_sample": quick}
    if not server.reference_steps and not client.steps:
        chosen["server.reference_steps"] = min(DEFAULT_STEPS, steps)
    return settings.adapted(lower).with_values(chosen)
