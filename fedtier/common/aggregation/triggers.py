"""Looking for a backdoor, which no loss on clean rows shows.

A step of SGD changes the weights of an input in proportion to that input. So an update that leans on a few pixels far
more than the held rows explain has seen something there. Lighting those pixels on the held rows tells what it learnt.
"""

import math

import numpy as np
import torch

from fedtier.common.aggregation.scoring import SupervisedValidationSet
from fedtier.common.compression.update import Update
from fedtier.common.task.examples import Examples

PATCH = 64  # one pixel in so many is lit
FLOOR = 0.02  # of the mean brightness, squared, that every pixel is taken to have: few rows miss what is rare
UNEXPLAINED = 30.0  # times the change that their brightness explains, from which the pixels are tried


class TriggerCheck:
    """For images, and a model whose first weights are those of a fully connected layer. Otherwise it finds nothing."""

    def __init__(self, validation: SupervisedValidationSet) -> None:
        self._validation, self._first = validation, validation.model.layout.parameters[0]
        self._pixel_max, self._pixels = validation.model.spec.pixel_max, math.prod(validation.model.spec.shape)
        self._able = bool(self._pixel_max and validation.model.spec.classes) and self._first.shape[1:] == (
            self._pixels,
        )
        if self._able:
            pixels = validation.rows.x.flatten(1).numpy().astype(np.float32)
            energy = np.einsum("ij,ij->j", pixels, pixels)
            energy += FLOOR * energy.mean() or 1.0
            self._explained = energy / energy.sum()

    def pull(self, update: Update) -> float:
        """By how much the update lets its unexplained pixels raise one class's output on all rows. 0 if it has none."""
        if not self._able or (patch := self._unexplained(update)) is None:
            return 0.0
        validation, lit = self._validation, self._validation.rows.x.clone()
        lit.view(len(lit), -1)[:, patch] = self._pixel_max or 0
        pair = [update, validation.unchanged()]
        gained = SupervisedValidationSet(
            validation.model, validation.task, validation.base, Examples(lit, validation.rows.y)
        ).outputs(pair) - validation.outputs(pair)
        by_class = (gained[0] - gained[1]).mean(1)
        return float(by_class.max() - by_class.mean())

    def _unexplained(self, update: Update) -> torch.Tensor | None:
        if update.positions is None:
            changes = update.values[self._first.span].view(self._first.shape).square().sum(0).double().cpu().numpy()
        else:
            positions = update.positions.cpu().numpy()
            inside = positions < self._first.span.stop
            squares = np.square(update.values.cpu().numpy()[inside], dtype=np.float64)
            changes = np.bincount(positions[inside] % self._pixels, squares, self._pixels)
        if not 0 < (total := changes.sum()) < math.inf:
            return None
        ratios, patch = torch.from_numpy(changes / total / self._explained).topk(self._pixels // PATCH + 1)
        return patch if float(ratios.mean()) > UNEXPLAINED else None
