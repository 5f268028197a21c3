"""Screening where no rows are held. It takes an honest majority, whose updates stand in for the rows.

While the model suffers from some senders' updates, the others all pull against them. That also happens to an honest
minority with unusual rows, but only until the model has learnt those. So only opposition that lasts is a fault.
"""

import math
import statistics
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedtier.common.aggregation.reputation import Reputations, in_good_standing
from fedtier.common.aggregation.scoring import SupervisedValidationSet
from fedtier.common.aggregation.screened import NO_EFFECT, NOT_FINITE, WRONG_WAY, Screened, with_bounded_buffers
from fedtier.common.aggregation.thresholds import CHANCE, LATITUDE
from fedtier.common.aggregation.votes import copies
from fedtier.common.compression.update import Update, Weights
from fedtier.common.model.model import Model
from fedtier.common.runtime.seeds import generator
from fedtier.common.task.examples import Examples

BLAME = 0.5  # reputation that an update at fault costs, so that the sixth is rejected. An ordinary one regains less
LEAST_BLAME = 1 / 3  # of that, for an opposed update that is longer than the peers'
HALF_NORMAL = 0.6  # standard deviation of the upper half of a standard normal distribution
FEW_PEERS = 5  # fewer may be alike by chance, so only a wide gap counts among them
MOST_DRIFT, LEAST_DRIFT = 4.0, 0.05  # times the median update's drift, and its effect
MOST_PEERS = 32  # that an update is compared with
MOST_VALUES = 1 << 24  # of the peers' updates that are made dense at once
PROBES = 16  # made-up rows


def screen_by_majority(
    model: Model, base: Weights, updates: Mapping[str, Update], reputations: Reputations
) -> Screened:
    """Updates `reputations`. The peers are the senders with next to no blame, or else the better half."""
    updates = evened(updates)
    lengths = {name: float(update.values.norm()) for name, update in updates.items()}
    reasons = {name: NOT_FINITE if size else NO_EFFECT for name, size in lengths.items() if not 0 < size < math.inf}
    if not (updates := {name: update for name, update in updates.items() if name not in reasons}):
        return Screened({}, {}, reasons)
    before = {name: reputations.reputation.get(name, 0.0) for name in updates}
    least = min(-BLAME, statistics.median_high(before.values()))
    peers = [name for name in updates if before[name] >= least]
    usual = statistics.median_low(lengths[name] for name in peers)
    reputations.length = max(reputations.length, usual)
    moved = [
        statistics.median_low(float((updates[n].buffers[s.span] - base.buffers[s.span]).norm()) for n in peers)
        for s in model.layout.buffers
    ]
    cosines = median_cosines(peers[:: math.ceil(len(peers) / MOST_PEERS)], updates, base.parameters)
    agreement = statistics.median(cosines[name] for name in peers)
    opposed, drift = opposed_by(peers, cosines, agreement), drifts(model, base, updates, peers, usual)
    counts = copies([*updates.values()], len(base.parameters), agreement)
    kept, shares = {}, {}
    for (name, update), alike in zip(updates.items(), counts, strict=True):
        length, crowd = lengths[name], alike if 2 * alike <= len(updates) else 1
        if drift[name] > MOST_DRIFT:
            change = -BLAME
        elif name in opposed:
            # In a real conflict the peers pull as hard as the sender. Beside rows that are yet to be learnt, their
            # updates stay short. But one far longer than they have ever been, and squarely against them, is sabotage.
            excess = max(0.0, length / (LATITUDE * reputations.length) - 1)
            change = -BLAME * min(1.0, max(LEAST_BLAME, usual / length)) - excess * opposed[name] ** 2
        else:  # A rejected sender is soon opposed no more. While it still asks for much, it may not have changed.
            change = BLAME / 5 if length <= LATITUDE * usual else 0.0
        reputation = before[name] + change
        reputations.reputation[name] = min(0.0, max(-CHANCE - BLAME, reputation))
        if in_good_standing(reputation):
            longest = usual if name in opposed else LATITUDE * usual
            kept[name] = with_bounded_buffers(update, model, base, moved).scaled(min(1.0, longest / length))
            shares[name] = reputations.share_after(name, MOST_DRIFT / max(MOST_DRIFT, drift[name]) / crowd) / crowd
        else:
            reasons[name] = WRONG_WAY
            reputations.note_rejection(name)
    return Screened(kept, shares, reasons)


def evened(updates: Mapping[str, Update]) -> dict[str, Update]:
    """Cut down updates with over twice the median number of entries, which would outweigh the compressed ones."""
    usual, kept = max(1, statistics.median_high(len(u.values) for u in updates.values())), dict(updates)
    for name, update in updates.items():
        if len(update.values) > LATITUDE * usual:
            places = update.values.abs().topk(usual, sorted=False).indices.sort().values
            positions = places if update.positions is None else update.positions[places]
            kept[name] = Update(update.values[places], positions, update.buffers)
    return kept


def opposed_by(peers: Sequence[str], cosines: Mapping[str, float], usual: float) -> dict[str, float]:
    """The senders whose updates point against most peers, while the `usual` peer's cosine is positive.

    Each has a number up to 1, at which the peers disagree with it as much as they agree with each other.
    """
    # Those who agree most show how much honest senders differ. All together would count the conflict as spread.
    spread = statistics.pstdev(cosines[name] for name in peers if cosines[name] >= usual) / HALF_NORMAL
    spread = spread if len(peers) >= FEW_PEERS else max(spread, 1 / len(peers))
    bound = min(-spread, usual - 2 * spread)
    return {name: min(1.0, -cosine / usual) for name, cosine in cosines.items() if cosine < bound and usual > 0}


def median_cosines(peers: Sequence[str], updates: Mapping[str, Update], parameters: Tensor) -> dict[str, float]:
    """Each update's median cosine with the peers, other than itself. A mean would favour a close-knit minority."""
    size, blocks = max(1, MOST_VALUES // len(parameters)), []
    for start in range(0, len(peers), size):
        some = peers[start : start + size]
        dense = parameters.new_zeros(len(some), len(parameters))
        for line, name in zip(dense, some, strict=True):
            updates[name].add_to(line, 1 / float(updates[name].values.norm()))
        blocks.append(torch.stack([_cosines(update, dense) for update in updates.values()]))
    cosines, numbers = torch.cat(blocks, 1), {name: number for number, name in enumerate(updates)}
    cosines[[numbers[name] for name in peers], range(len(peers))] = math.nan
    return dict(zip(updates, cosines.nanquantile(0.5, 1).nan_to_num().tolist(), strict=True))


def _cosines(update: Update, units: Tensor) -> Tensor:
    part = units if update.positions is None else units.index_select(1, update.positions.to(units.device))
    cosines: Tensor = part @ normalize(update.values, dim=0).to(units.device)
    return cosines.cpu()


def drifts(
    model: Model, base: Weights, updates: Mapping[str, Update], peers: Sequence[str], length: float
) -> dict[str, float]:
    """How far each update, at this `length`, moves all of a classifier's outputs together, relative to the median peer.

    The loss does not see that, so no honest device asks for it or pulls against it, and it can grow until training
    diverges. It shows on any inputs, so they are made up.
    """
    spec, task = model.spec, model.supervised
    if not task or not spec.classes:
        return dict.fromkeys(updates, 1.0)
    x = torch.from_numpy(generator("probes").random((PROBES, *spec.stored_shape))) * (spec.pixel_max or 1)
    x = model.probe(PROBES).cpu() if spec.integers else x  # ids at random may be no sequence that the model takes
    rows = Examples((x if spec.dtype.is_floating_point else x.round()).to(spec.dtype), torch.zeros(PROBES).long())
    probes = SupervisedValidationSet(model, task, base, rows)
    scaled = [Update(u.values * (length / float(u.values.norm())), u.positions, base.buffers) for u in updates.values()]
    outputs = probes.outputs([probes.unchanged(), *scaled]).double()
    change = (outputs[1:] - outputs[:1]).nan_to_num(0, 0, 0)
    found = dict(zip(updates, change.mean(1).norm(dim=1).tolist(), strict=True))
    effects = dict(zip(updates, change.square().mean(1).sum(1).sqrt().tolist(), strict=True))
    # A linear model's honest updates have no drift but that of rounding.
    usual = statistics.median_low(max(found[name], LEAST_DRIFT * effects[name]) for name in peers)
    return {name: drift / usual if usual else 1.0 for name, drift in found.items()}
