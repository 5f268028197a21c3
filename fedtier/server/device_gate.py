"""Whether a run's model is fit to deliver, by the devices' scores. A server with no test rows decides in this way."""

import math
from collections.abc import Mapping

from fedtier.common.protocol.scores import Parts
from fedtier.common.task.sums import ACTUAL, LABEL, LOSS, Sums, added, bounded
from fedtier.server.fitness import Fault, Score, beats_guessing, is_worse

FEW_ROWS = 100  # with fewer steering rows in the fleet, the reported rows help to decide


def can_tell_guessing(sums: Sums) -> bool:
    """Under a user's task or client there is no telling the loss of a model that ignores its input."""
    return bool(sums.recalls) or LABEL in sums.totals


def objection(ours: Mapping[str, Parts], first: Mapping[str, Parts], *, has_start: bool) -> str | None:
    """Why the model must not be delivered, or None. `first` is of the model that training began with, or empty.

    The fleet's sums are judged without each device in turn, so one of the verdicts is free of any single liar.
    If they differ, the devices vote, each by its own rows.
    """
    both = added(bounded(_deciding(ours, False)).values()).rows < FEW_ROWS
    now, then = _deciding(ours, both), _deciding(first, both)
    names = sorted(now.keys() & then.keys()) or sorted(now)
    now, then = (bounded({name: found[name] for name in names if name in found}) for found in (now, then))
    total, total_then = added(now.values()), added(then.values()) if then else None

    def judged(sums: Sums, before: Sums | None) -> Fault | None:
        return _fault(sums, before, has_start)

    def without(name: str) -> Fault | None:
        return judged(added([total, now[name]], [1, -1]), total_then and added([total_then, then[name]], [1, -1]))

    faults = [without(name) for name in names] if len(names) > 1 else [judged(total, total_then)]
    if any(faults) and not all(faults):
        faults = [judged(now[name], then.get(name)) for name in names]
    found = [fault for fault in faults if fault]
    if 2 * len(found) < len(faults):
        return None
    fault = max(found, key=found.count)
    if fault != judged(total, total_then):
        return f"it is {fault} on the held-out rows of at least half of the {len(names):,} devices"
    other = _score(total_then) if total_then and fault != Fault.GUESSING else _guess(total)
    return f"it is {fault} on the devices' {total.rows:,.0f} held-out rows ({_score(total).against(other)})"


def _deciding(devices: Mapping[str, Parts], both: bool) -> dict[str, Sums]:
    """Each device's sums for the decision. One without steering rows is judged on its reported rows."""
    found = {
        name: [*filter(None, (parts.steering, parts.reported))][: 2 if both else 1] for name, parts in devices.items()
    }
    return {name: added(parts) for name, parts in found.items() if parts}


def _fault(ours: Sums, first: Sums | None, has_start: bool) -> Fault | None:
    if first and has_start and _worse(ours, first):
        return Fault.WORSE
    if can_tell_guessing(ours) or not math.isfinite(ours.mean(LOSS)):
        return None if _beats_guessing(ours) else Fault.GUESSING
    if first and not has_start and not ours.mean(LOSS) < first.mean(LOSS):
        return Fault.UNTRAINED
    return None


def _score(sums: Sums) -> Score:
    return Score(sums.mean(LOSS), 1 - sums.balanced_accuracy if sums.recalls else None)


def _guess(sums: Sums) -> Score:
    if not sums.recalls:
        return Score(sums.variance if LABEL in sums.totals else sums.mean(LOSS) + abs(sums.mean(LOSS)))
    counts = [sums.counts[ACTUAL][number] for number in sums.recalls]
    entropy = -sum(count * math.log(count / sum(counts)) for count in counts) / sum(counts)
    return Score(entropy, 1 - 1 / max(2, len(counts)))


def _beats_guessing(sums: Sums) -> bool:
    ours, guess = _score(sums), _guess(sums)
    variances = [score.error * (1 - score.error) for score in (ours, guess) if score.error is not None]
    return beats_guessing(ours, guess, math.sqrt(max(variances) / sums.balanced_rows) if variances else None)


def _worse(now: Sums, then: Sums) -> bool:
    ours, start, noise = _score(now), _score(then), None
    if ours.error is not None and start.error is not None:
        noise = math.sqrt(max(0, ours.error + start.error) / now.balanced_rows)
    # Sums do not tell how a row's loss varies, so it is taken to vary by as much as its mean.
    return is_worse(ours, start, _guess(then), Score(abs(start.loss) / math.sqrt(now.rows), noise))
