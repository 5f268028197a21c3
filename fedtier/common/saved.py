"""model.safetensors: a plain `state_dict`, with what it takes to use it in the file's own header."""

import msgspec
import safetensors.torch

from fedtier.common.examples import Task
from fedtier.common.model import Model
from fedtier.common.settings import Architecture
from fedtier.common.update import Weights

MODEL_FILE = "model.safetensors"
FORMAT = 1


class Card(msgspec.Struct, frozen=True):
    format: int
    source: str
    hidden: list[int] | None
    task: Task


def saved_model(model: Model, weights: Weights, architecture: Architecture) -> bytes:
    """One file, so that replacing it can never pair new weights with an old description."""
    card = Card(FORMAT, architecture.source, architecture.hidden, model.task)
    return safetensors.torch.save(model.state_dict(weights), {"fedtier": msgspec.json.encode(card).decode()})
