"""Evidence for screening where no rows are held. It takes an honest majority, which stands in for the rows."""

import statistics
from collections.abc import Sequence

import torch
from torch.nn.functional import normalize

from fedtier.common.aggregation.evidence import Evidence, UpdateEvaluator
from fedtier.common.aggregation.reputation import Scale
from fedtier.common.aggregation.scoring import ValidationSet
from fedtier.common.aggregation.votes import sketch
from fedtier.common.compression.update import Update

P = 1
CHANCE_COSINE = 0.04  # which counts as one standard error of agreement


class ByMajority(UpdateEvaluator):
    """It measures an update along the way that the model has come, which is what the whole fleet has agreed on so far.

    Flipped signs and wrong labels lead back along that way, and noise is at right angles to it.
    """

    def __init__(self, validation: ValidationSet, peers: Sequence[Update]) -> None:
        """`peers` are the round's updates from senders in good standing."""
        super().__init__(validation)
        self._peers, self._way = (
            peers,
            normalize(validation.base.parameters - validation.model.initial.parameters, dim=0),
        )
        cosines = [self._cosine(update) for update in peers]
        self._level = min(0.0, statistics.median(cosines))  # weight decay leads all updates back a little
        self._length = statistics.median_low(float(update.values.norm()) for update in peers)

    def scale(self, server_round: int) -> Scale:
        """Of the median update, which stands in for a reference update."""
        base, slots = self.validation.base.buffers, self.validation.model.layout.buffers
        moved = [[float((u.buffers[s.span] - base[s.span]).norm()) for u in self._peers] for s in slots]
        return Scale(self._length, self._length, tuple(map(statistics.median_low, moved)), server_round)

    def examine(self, updates: Sequence[Update]) -> list[Evidence]:
        return list(map(self._examine, updates))

    def _examine(self, update: Update) -> Evidence:
        length, cosine = float(update.values.norm()), self._cosine(update)
        effect = length * max(1.0, length / (self._length or 1e30)) ** P
        direction = normalize(sketch(update, len(self._way)), dim=0)
        return Evidence(length, effect, (cosine - self._level) / CHANCE_COSINE, 0.0, direction)

    def _cosine(self, update: Update) -> float:
        way = self._way if update.positions is None else self._way[update.positions]
        return float(torch.nan_to_num(normalize(update.values, dim=0) @ way))
