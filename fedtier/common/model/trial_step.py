"""The mistakes that one trial step of a user's model and task brings to light."""

import inspect
import sysconfig
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fedtier.common.errors import InputError

_LIBRARIES = (str(Path(__file__).parents[2]), *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))


def needs_closure(optimizer: Optimizer) -> bool:
    """Whether its `step` cannot be called without one, as that of LBFGS cannot."""
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def trial_step(task: str, parameters: list[nn.Parameter], optimizer: object, losses: Callable[[], Tensor]) -> None:
    """After a backward pass. A run trains copies of the model, so whatever holds on to the original trains nothing."""
    if all(parameter.grad is None for parameter in parameters):
        raise InputError(f"{task}.loss does not depend on the trained parameters. Call the model that it is given.")
    if optimizer is None:
        return
    if not isinstance(optimizer, Optimizer):
        raise InputError(
            f"{task}.optimizer gives a {type(optimizer).__name__}. It must give one torch.optim optimiser. "
            "For a schedule, set client.schedule."
        )
    if not {id(one) for group in optimizer.param_groups for one in group["params"]} <= set(map(id, parameters)):
        raise InputError(
            f"{task}.optimizer has other parameters than those that it is given. Use only those, and make whatever "
            "is to be trained a part of the model."
        )

    @torch.enable_grad()
    def closure() -> Any:
        optimizer.zero_grad()
        (loss := losses().mean()).backward()  # type: ignore[no-untyped-call]
        return loss.detach()

    if needs_closure(optimizer):
        optimizer.step(closure)
    else:
        optimizer.step()


def trial_failure(error: Exception) -> InputError:
    """With the last line of the user's own code that it came through, since the command shows no traceback."""
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_LIBRARIES)]
    place = f" in {own[-1].name} ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    remedy = "Give a torch.nn.Module that can be copied and trained on these rows."
    if all(word in str(error).lower() for word in ("double", "float")):
        remedy = "A batch keeps its types, so make the rows float32, or the whole model float64."
    return InputError(f"a trial step of the model and its task fails{place}: {error!r:.400}. {remedy}")
