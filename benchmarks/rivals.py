"""Other defences, each given its best chance, as settings and as rules to put in place of fedtier's screening."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch

from fedtier.common.aggregation import steps as aggregation
from fedtier.common.aggregation.reputation import Scale
from fedtier.common.aggregation.screening import Screened
from fedtier.common.compression.update import Update
from fedtier.common.config.settings import Settings
from fedtier.common.model.layout import named, split
from fedtier.common.task.examples import joined
from fedtier.simulation.run import Simulation

STOCK = ["FedMedian", "FedTrimmedAvg", "MultiKrum", "Bulyan"]
FLAT = [*STOCK, "FLTrust"]
IN_OUR_PLACE = ["learnt weights", "clip and best prefix"]
MOMENTUM = 0.7


def settings_of(defence: str, base: Settings, bad_share: float) -> tuple[dict[str, object], bool]:
    """Its settings, and whether its rule admits being told the true number of attackers."""
    if defence == "fedavg":
        return {"preset": "fedavg", "server.momentum": MOMENTUM}, True
    if defence not in FLAT:
        return {}, True
    # Flat and uncompressed, with as many rounds as our devices are asked in.
    flat = {"preset": "fedavg", "topology.edges": 0, "server.rounds": base.server.rounds * base.edge.rounds}
    flat |= {"server.momentum": MOMENTUM, "server.weighting": "equal"}
    if defence == "FLTrust":
        return flat | {"server.screen": True}, True
    asked = round(base.topology.fraction * base.topology.devices)
    bad = round(bad_share * asked)
    most = {"MultiKrum": (asked - 3) // 2, "Bulyan": (asked - 3) // 4}.get(defence, (asked - 1) // 2)
    told = min(bad, most)
    options = {
        "FedMedian": {},
        "FedTrimmedAvg": {"beta": told / asked},
        "MultiKrum": {"num_malicious_nodes": told, "num_nodes_to_select": max(1, asked - bad)},
        "Bulyan": {"num_malicious_nodes": told},
    }
    return flat | {"server.strategy": defence, "server.options": options[defence]}, told == bad


def scaled(update: Update, factor: float) -> Update:
    return Update(update.values * factor, update.positions, update.buffers)


def clipped(updates: dict[str, Update], longest: float) -> dict[str, Update]:
    return {name: scaled(u, longest / max(longest, float(u.values.norm()))) for name, u in updates.items()}


def outcome(updates: dict[str, Update], shares: dict[str, float]) -> Screened:
    kept = {name: share for name, share in shares.items() if share > 0}
    return Screened({name: updates[name] for name in kept}, kept, dict.fromkeys(updates.keys() - kept, "no weight"))


class FLTrust:
    """Cao et al. (2021): every update at the reference's length, weighted by its cosine with it if positive."""

    def note(self, evaluator, reference, server_round) -> Scale:
        self._reference = reference.values
        return Scale()  # which makes a new reference due in every round

    def __call__(self, evaluator, updates, record) -> Screened:
        length = float(self._reference.norm())
        unit = {name: scaled(u, length / (float(u.values.norm()) or 1)) for name, u in updates.items()}
        return outcome(unit, {name: float(u.values @ self._reference) for name, u in unit.items()})


def learnt_weights(evaluator, updates, record) -> Screened:
    """Clip to the reference's length, then take a few steps on the mixing weights against the held loss."""
    model, rows, updates = evaluator.scorer.model, evaluator.scorer.rows, clipped(updates, record.scale.length)
    dense = torch.stack([update.add_to(torch.zeros(model.layout.size)) for update in updates.values()])
    scores, slots = torch.zeros(len(updates), requires_grad=True), model.layout.parameters
    optimiser = torch.optim.Adam([scores], lr=0.3)
    for _ in range(8):
        tensors = named(slots, split(slots, evaluator.scorer.base.parameters + scores.softmax(0) @ dense))
        optimiser.zero_grad()
        model.losses(model.forward(tensors, model.spec.inputs(rows.x)), rows.y).mean().backward()
        optimiser.step()
    return outcome(updates, dict(zip(updates, scores.detach().softmax(0).tolist(), strict=True)))


def clip_and_best_prefix(evaluator, updates, record) -> Screened:
    """Clip to the reference's length, then choose as the server does."""
    updates, scorer = clipped(updates, record.scale.length), evaluator.scorer
    losses = aggregation.candidate_losses(updates, scorer.losses)
    kept = aggregation.select(scorer.base, updates, losses, "auto", scorer.losses)
    return outcome(updates, {name: float(name in kept) for name in updates})


@contextmanager
def in_force(defence: str, simulation: Simulation) -> Iterator[None]:
    rule = {"FLTrust": FLTrust(), "learnt weights": learnt_weights, "clip and best prefix": clip_and_best_prefix}
    with ExitStack() as stack:
        if defence in rule:
            stack.enter_context(patch.object(aggregation, "screen", rule[defence]))
        if defence == "FLTrust":  # its reference is trained on every public row
            public = joined(list(vars(simulation.trial.pools).values()))
            stack.enter_context(patch.object(aggregation, "second_sample", lambda *_: public))
            stack.enter_context(patch.object(aggregation, "scale_of", rule[defence].note))
        if defence in STOCK:  # they weigh by the claimed rows, which attackers inflate
            stack.enter_context(patch("fedtier.simulation.attacks.hostile.CLAIMED_ROWS", 600))
            stack.enter_context(patch("gc.collect"))  # Bulyan calls it for every update
        yield
