"""Whether an .npz file's whole numbers are ids, such as tokens, or amounts. Unless a setting says, the model shows."""

import logging
import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedtier.common.config.importing import names_code
from fedtier.common.config.settings import Data, Settings
from fedtier.common.errors import InputError
from fedtier.common.model.architectures import Factory, build
from fedtier.common.runtime.seeds import Stream, derive
from fedtier.common.task.spec import TaskSpec
from fedtier.data.files import arrays, find
from fedtier.data.schema.inference import label_name
from fedtier.data.table import key

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Use:
    """What a model does with its inputs."""

    takes_integers: bool
    takes_floats: bool
    differentiable: bool  # a gradient reaches the inputs, so some of them count as amounts
    looked_up: bool  # an embedding's indices depend on the inputs
    looked_up_as_given: bool  # those indices are the inputs themselves

    @property
    def ids(self) -> bool:
        return self.takes_integers and (not self.takes_floats or (self.looked_up_as_given and not self.differentiable))

    @property
    def unclear(self) -> bool:
        return not self.ids and (self.looked_up or (self.takes_integers and not self.differentiable))


def _run(module: nn.Module, x: Tensor) -> tuple[Tensor | None, list[Tensor]]:
    """The outputs, or None if the model fails, and the indices that its embeddings got."""
    outputs, indices = None, list[Tensor]()
    with ExitStack() as hooks, suppress(Exception), Stream(derive("probe")), torch.enable_grad():
        for layer in module.modules():
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
                hooks.enter_context(layer.register_forward_pre_hook(lambda _, given: indices.extend(given[:1])))
        outputs = module(x)
    return outputs, indices


def use_of(module: nn.Module, shape: tuple[int, ...]) -> Use:
    """Tried on zeros and ones, which every vocabulary has."""
    zeros = torch.zeros(2, *shape, requires_grad=True)
    of_floats, of_integers = _run(module.eval(), zeros)[0], _run(module, zeros.long())[0]
    gradient = None
    if isinstance(of_floats, Tensor) and of_floats.requires_grad:
        with suppress(RuntimeError):
            (gradient,) = torch.autograd.grad(of_floats, zeros, torch.ones_like(of_floats), allow_unused=True)
    before, after = (_run(module, x if of_floats is not None else x.long())[1] for x in (zeros, zeros + 1))
    moved = [(a, b) for a, b in zip(before, after, strict=False) if not torch.equal(a, b)]
    as_given = any(bool((a == 0).all() and (b == 1).all()) for a, b in moved)
    return Use(of_integers is not None, of_floats is not None, gradient is not None, bool(moved), as_given)


def _uses(settings: Settings, own: Factory, shape: tuple[int, ...]) -> Iterator[Use]:
    """As stored, and with the channel axis that amounts of this shape gain."""
    for tried in [shape, (1, *shape)] if len(shape) == 2 else [shape]:
        with suppress(InputError):  # whoever builds the model for the run reports that
            use = use_of(build(settings.model, TaskSpec(tried, ("0", "1")), settings.seed, own), tried)
            if use.takes_integers or use.takes_floats or use.looked_up:
                yield use


def _already_imported(source: str) -> Factory | None:
    """Only whoever knows the CONFIG's folder may import the user's code."""
    module, _, name = source.partition(":")
    return getattr(sys.modules.get(module), name, None)


def with_integers(settings: Settings, own: Factory | None = None) -> Settings:
    """With `data.integers` set, if the first file is an .npz. For a task that no earlier run has settled."""
    data, is_own = settings.data, bool(own) or names_code(settings.model.source)
    source = data.public if isinstance(data.public, str) else data.source
    if data.integers == "amounts" or not source:
        return settings
    path = find(source)[0]
    stored = arrays.described(path) if path.suffix.lower() == ".npz" else {}
    if data.integers and not (stored and is_own):
        raise InputError(
            'data.integers = "ids" needs .npz files, and a model.source of your own, such as one with an embedding. '
            "Give those, or remove the setting."
        )
    others = {key(name) for name in (label_name(data), data.device, data.site, *data.drop) if name}
    inputs = {name: about for name, about in stored.items() if len(about[0]) > 1 or key(name) not in others}
    if not inputs:
        return settings
    name = max(inputs, key=lambda name: (len(inputs[name][0]), inputs[name][1].kind in "iu"))
    shape, whole = inputs[name][0][1:], inputs[name][1].kind in "iu"
    ids = data.integers == "ids"
    if not ids and is_own and (own := own or _already_imported(settings.model.source)):
        use = next(_uses(settings, own, shape or (len(inputs),)), None)
        if use and use.unclear and whole:
            raise InputError(
                f"{path}: the whole numbers in {name!r} could be ids or amounts for this model. "
                'Set data.integers to "ids" to give them to it as they are, or to "amounts" to standardise them.'
            )
        ids = bool(use and use.ids)
    if ids:
        _check_whole_array(data, name, math.prod(shape))
    elif whole and shape and not (len(shape) > 1 and inputs[name][1].name == "uint8"):  # those are pixels
        log.info("%r is taken as amounts, and standardised. Ids, such as tokens, need a model with an embedding", name)
    settled = data.model_copy(update={"integers": "ids" if ids else "amounts"})
    return settings.model_copy(update={"data": settled})


def _check_whole_array(data: Data, name: str, width: int) -> None:
    """`init` may have written settings for its columns, before there was a model that takes ids."""
    columns = {key(f"{name}{i}") for i in range(width)}
    named = [setting for setting in ("drop", "categories", "values") if columns & set(map(key, getattr(data, setting)))]
    if named:
        raise InputError(
            f"the model takes {name!r} whole, as ids. Take its columns, such as '{name}0', out of "
            f"{' and '.join(f'data.{setting}' for setting in named)}."
        )
