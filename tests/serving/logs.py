"""Models of windows with random weights, awkward logs, and each interface's answers to them."""

import io
import sys
from pathlib import Path

import numpy as np
import torch

from fedtier.common.config.settings import Architecture, Data
from fedtier.common.model.architectures import build
from fedtier.common.model.model import Model
from fedtier.common.model.saved import saved_model
from fedtier.common.task.schema import Feature, Schema
from fedtier.common.task.spec import TaskSpec
from fedtier.data.timing import Pace, with_timing

START, STEP = 1_700_000_000, 60
FEATURES = (Feature("load", "number", 5, 2, 0, 10, gaps=True), Feature("mode", "category", categories=("eco", "full")))


def save_model(classes=(), features=FEATURES, **settings):
    """As the RUN `run`. With a `window` or a `horizon`, ten minutes without a row are a long gap."""
    spec = TaskSpec((4,), classes, schema=Schema("y", features), centre=20, scale=3)
    spec = with_timing(spec, Data(**({"time": "at", "device": "unit"} | settings)), Pace(STEP, 10 * STEP, True, 32))
    module, rng = build(Architecture(), spec, 0, None), torch.Generator().manual_seed(0)
    for parameter in module.parameters():  # some start at zero
        parameter.detach().normal_(0, 0.1, generator=rng)
    model = Model(module, spec)
    Path("run").mkdir()
    Path("run/model.safetensors").write_bytes(saved_model(model, model.initial, Architecture()))
    return model


def log_rows(count=150, seed=0):
    """In order of time, from three devices, with jitter, gaps, repeated times, and missing cells and labels."""
    rng = np.random.default_rng(seed)
    seconds = START + rng.choice([0, 20, 25, 90, 900], count, p=[0.3, 0.4, 0.2, 0.08, 0.02]).cumsum()
    columns = {
        "at": seconds.astype("M8[s]").astype(str),
        "unit": rng.choice(["a", "b", "c"], count),
        "load": np.where(rng.random(count) < 0.1, "", rng.normal(5, 2, count).round(2).astype(str)),
        "mode": rng.choice(["eco", "Full", "", "new"], count),
        "y": np.where(rng.random(count) < 0.3, "", rng.choice(["18", "21", "95"], count)),
    }
    return [dict(zip(columns, map(str, cells), strict=True)) for cells in zip(*columns.values(), strict=True)]


def text_of(rows):
    return "".join(",".join(cells) + "\n" for cells in [rows[0], *(row.values() for row in rows)])


class Pipe(io.BufferedIOBase):
    """Standard input that brings these pieces, one at a time."""

    def __init__(self, pieces):
        self.buffer, self._pieces = self, iter(pieces)

    def read1(self, size):
        piece = next(self._pieces, b"")
        return piece if isinstance(piece, bytes) else piece.encode()


def piped(cli, pieces, *flags):
    before, sys.stdin = sys.stdin, Pipe(pieces)
    try:
        return cli("predict", "run", "-", *flags)
    finally:
        sys.stdin = before
