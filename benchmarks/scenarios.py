"""Trials of images in which screening could wrong honest devices, or miss faulty ones."""

import dataclasses

import numpy as np
import torch

from fedtier.common.task.examples import Examples, Pools, joined
from fedtier.data.trial import Trial, assemble

RARE = 8  # the class
HOLDERS = 3


def rare_class(trial: Trial, settings) -> Trial:
    """Only the three devices with most of one class keep their rows of it."""
    holders = sorted(trial.devices, key=lambda name: -int((trial.devices[name].y == RARE).sum()))[:HOLDERS]
    devices = {
        name: rows if name in holders else rows.take((rows.y != RARE).nonzero()[:, 0].numpy())
        for name, rows in trial.devices.items()
    }
    spec = assemble(trial.spec, trial.test, joined(trial.pools.parts), devices, settings).spec
    return dataclasses.replace(trial, spec=spec, devices=devices)


def unlike_public(trial: Trial, settings) -> Trial:
    """The public images are from another camera: half as bright, two pixels off, and blurred."""

    def changed(rows: Examples) -> Examples:
        blurred = torch.nn.functional.avg_pool2d(rows.x.float().roll((2, 2), (-2, -1)), 3, 1, 1)
        return Examples((blurred / 2).to(rows.x.dtype), rows.y)

    return dataclasses.replace(trial, pools=Pools(*map(changed, trial.pools.parts)))


def faulty_labels(trial: Trial, settings) -> Trial:
    """Three devices in ten have their classes in reverse order. Unlike attackers, they run the ordinary code."""
    last = len(trial.spec.classes) - 1
    devices = {
        name: Examples(rows.x, last - rows.y) if number % 10 < 3 else rows
        for number, (name, rows) in enumerate(trial.devices.items())
    }
    return dataclasses.replace(trial, devices=devices)


def inverted_minority(trial: Trial, settings) -> Trial:
    """Two honest devices in ten have images with inverted contrast, and so has a fifth of the test rows."""

    def inverted(rows: Examples) -> Examples:
        return Examples(trial.spec.pixel_max - rows.x, rows.y)

    devices = {name: inverted(rows) if i % 10 < 2 else rows for i, (name, rows) in enumerate(trial.devices.items())}
    fifth = np.arange(len(trial.test)) % 5 == 0
    test = joined([inverted(trial.test.take(np.flatnonzero(fifth))), trial.test.take(np.flatnonzero(~fifth))])
    return dataclasses.replace(trial, devices=devices, test=test)


SCENARIOS = {
    "faulty-labels": faulty_labels,
    "inverted-minority": inverted_minority,
    "rare-class": rare_class,
    "unlike-public": unlike_public,
}
