"""A torch module and its task, as a function of the weights."""

import copy
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.data import TensorDataset

from fedtier.common.compression.update import Weights
from fedtier.common.errors import InputError
from fedtier.common.model.abstract import AbstractModel, Footprint
from fedtier.common.model.autograd import Autograd, footprint_of, suits_channels_last
from fedtier.common.model.layout import Layout, Slot, check_fit, named, split
from fedtier.common.model.manual_backprop import ManualBackprop
from fedtier.common.model.recognising import network_of
from fedtier.common.model.replica import Replica
from fedtier.common.model.traits import FIXED, Traits
from fedtier.common.model.trial_step import observe, trial_failure, trial_step
from fedtier.common.runtime.hardware import CPU, Processor, is_cpu, moved_to, processor
from fedtier.common.runtime.heap import trim_heap
from fedtier.common.runtime.seeds import Stream, derive
from fedtier.common.task.anomaly import Anomaly
from fedtier.common.task.examples import Examples, Indices, Rows, Windows, in_batches
from fedtier.common.task.spec import TaskSpec
from fedtier.common.task.supervised import Supervised, built_in_task
from fedtier.common.task.task import Task, overrides
from fedtier.common.training.job import Job, Trained
from fedtier.common.training.reference import train_one
from fedtier.common.training.statistics import with_statistics

PROBED_ROWS = 3
LARGE = 1 << 24  # trained parameters, from which memory counts for more than the time that a copy takes
_SHARING = threading.Lock()


def in_its_precision(module: nn.Module, *, own_task: bool) -> nn.Module:
    """In float32, unless it is all in float64 for a task whose batches keep their types. Weights travel in float32."""
    double = all(parameter.dtype == torch.float64 for parameter in module.parameters())
    return module if own_task and double else module.float()


class Model(AbstractModel):
    """Takes the module over. Safe to call from several threads; if `traits.random`, inside a `Stream`.

    A user's `task` needs a `sample` of rows to be tried on, or else the `traits` that another node has found.
    """

    def __init__(
        self,
        module: nn.Module,
        spec: TaskSpec,
        train: Sequence[str] = ("*",),
        seed: int = 0,
        *,
        task: Task | None = None,
        sample: Rows | None = None,
        traits: Traits | None = None,
        device: Processor | None = None,
    ) -> None:
        self.task = task or (Anomaly() if spec.anomaly else built_in_task(spec))
        self.spec, self.device = spec, torch.device(device or processor())
        self.supervised = self.task if isinstance(self.task, Supervised) else None
        self.module = in_its_precision(module, own_task=not (self.supervised or spec.anomaly)).to(self.device)
        self._filling = 0  # of the inputs that the module is tried on
        if self.supervised:
            with Stream(derive(seed, "lazy layers")):
                self._check_outputs()
            sample = Examples(self._made_up(2), torch.zeros(2, dtype=torch.int64 if spec.classes else None))
        elif spec.anomaly:
            sample = Examples(self._made_up(2), torch.zeros(2))
        elif any(map(nn.parameter.is_lazy, self.module.parameters())):
            raise InputError("the model has lazy layers whose sizes are not known yet. Call it once on a batch first.")
        self.layout = Layout.of(self.module, train)
        trained = {id(self.module.get_parameter(slot.names[0])) for slot in self.layout.parameters}
        for parameter in self.module.parameters():
            parameter.requires_grad_(id(parameter) in trained)
        network = network_of(self.module, spec) if self.supervised or isinstance(self.task, Anomaly) else None
        self.manual_backprop = ManualBackprop(self, network) if network else None
        self.passes = self.manual_backprop or Autograd(self)
        self.has_batch_norm = any(
            isinstance(layer, _BatchNorm) or "BatchNorm" in type(layer).__name__ for layer in self.module.modules()
        )
        if self.layout.spills and not (network or traits):
            self.assume(Traits())  # which takes the module's parameters out of memory before the trial step
        self.assume(FIXED if network else traits or self._observe(sample))

    def assume(self, traits: Traits) -> None:
        """Lay the weights out for these traits. Only before any weights have been made of the model."""
        self.traits, self.layout = traits, Layout.of(self.module, ("*",), traits.constants)
        if odd := [
            slot.names[0] for slot in self.layout.parameters + self.layout.buffers if "complex" in str(slot.dtype)
        ]:
            raise InputError(
                f"{odd[0]} is complex, and only real numbers travel. Store it as torch.view_as_real gives it, and "
                "call torch.view_as_complex in forward."
            )
        self.initial = self.layout.idle_weights(self.module.state_dict())
        self._idle: list[Replica] = []
        if self._is_large:
            slots = self.layout.parameters
            for slot, part in zip(slots, split(slots, self.initial.parameters), strict=True):
                self.module.get_parameter(slot.names[0]).data = part  # only its replicas are ever trained
            trim_heap()
        self._channels_last = suits_channels_last(self)

    @property
    def _is_large(self) -> bool:
        return self.layout.spills or (self.layout.size >= LARGE and is_cpu(self.device))

    def _observe(self, sample: Rows | None) -> Traits:
        if not sample:
            return Traits()
        rows = in_batches(sample, PROBED_ROWS)[0]
        rows = rows.repeat(2) if len(rows) == 1 else rows
        try:
            replica = Replica(self.module, self.layout)
            optimizer = self.task.optimizer(replica.parameters)

            def losses() -> Tensor:
                return self.row_losses(replica.module, self.batch(sample, rows), len(rows))

            traits = observe(
                replica,
                losses,
                lambda: trial_step(type(self.task).__name__, replica.parameters, optimizer, losses),
                lambda: self.row_metrics(replica.module, self.batch(sample, rows), len(rows)),
            )
            replica.release()
            return traits
        except InputError:
            raise
        except Exception as error:
            raise trial_failure(error) from error

    def _made_up(self, rows: int) -> Tensor:
        return torch.full((rows, *self.spec.shape), self._filling, dtype=self.spec.dtype)

    def probe(self, rows: int = 2) -> Tensor:
        """Inputs to try the model on."""
        return self.inputs(self._made_up(rows))

    def structure(self) -> str:
        """The layers, as the module prints them."""
        return re.sub(r"0x[0-9a-f]+", "", repr(self.module))

    def _check_outputs(self) -> None:
        modes = [(layer, layer.training) for layer in self.module.modules()]
        for self._filling in (0, 1):  # zeros may be padding, of which alone no sequence can be packed
            try:
                with torch.no_grad():
                    outputs = self.module.eval()(probe := self.probe())
                break
            except Exception as error:
                if self._filling:
                    raise InputError(
                        f"the model fails on a batch of shape {tuple(probe.shape)}: {error!r}. "
                        f"It must accept inputs of shape {self.spec.shape}."
                    ) from error
        for layer, training in modes:
            layer.training = training
        shape = tuple(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
        if shape != (2, self.spec.outputs) and (self.spec.classes or shape != (2,)):
            raise InputError(f"the model gives {shape} for 2 rows. It must give a tensor of (2, {self.spec.outputs}).")

    @contextmanager
    def replica(self, weights: Weights | None, *, training: bool) -> Iterator[Replica]:
        """A working copy with these weights, for this thread alone until the block ends."""
        if weights and self._is_large and not training:
            replica = self._for_scoring(weights)
        else:
            replica = self._replica(blank=bool(weights))
            if weights:
                replica.load(weights)
        replica.set_mode(training)
        try:
            yield replica
        except IndexError as error:
            if not self.spec.integers:
                raise
            raise InputError(
                f"the model fails on the ids in these rows: {error}. Give only ids from 0 to below the size of its "
                "embedding, or train a model with a larger one."
            ) from error
        if self._is_large:
            replica.release()
        else:
            self._idle.append(replica)

    def _replica(self, *, blank: bool) -> Replica:
        try:
            return self._idle.pop()
        except IndexError:
            return Replica(self.module, self.layout, channels_last=self._channels_last, blank=blank)

    def _for_scoring(self, weights: Weights) -> Replica:
        """The threads that score a large model share one copy of it, however many cores there are."""
        with _SHARING:
            replica = self._replica(blank=True)
            if any(getattr(layer, "max_norm", None) for layer in self.module.modules()):  # it writes even in eval()
                replica.load(weights)
            else:
                replica.share(weights)
        return replica

    def check_constants(self, replica: Replica) -> None:
        """After training. What a constant buffer has learnt would otherwise be lost without a word."""
        for name in self.traits.constants:
            if not torch.equal(replica.module.get_buffer(name), self.module.get_buffer(name)):
                raise InputError(
                    f"training changed the buffer {name!r}, which a trial step had left alone, so it does not travel. "
                    "Have its layer write to one of its buffers in every step, such as a counter."
                )

    def inputs(self, x: Tensor) -> Tensor:
        on_device: Tensor = moved_to(x, self.device)
        return self.spec.inputs(on_device)

    def batch(self, rows: Rows, numbers: Indices) -> Any:
        """Lazy rows must be read inside a `Stream`."""
        as_tensors = self.supervised or not overrides(self.task, "collate")
        if isinstance(rows, Examples | Windows):
            some = rows.take(numbers)
            if as_tensors:
                return [self.inputs(some.x), moved_to(some.y, self.device)]
            read = list(zip(self.spec.inputs(some.x), some.y, strict=True))
        elif as_tensors and not self.supervised and [type(source) for source in rows.sources] == [TensorDataset]:
            return moved_to(list(rows.sources[0][rows.numbers[numbers]]), self.device)  # type: ignore[index]
        else:
            read = rows.read(numbers)
        try:
            return moved_to(self.task.collate(read), self.device)
        except (RuntimeError, TypeError, KeyError) as error:
            if overrides(self.task, "collate"):
                raise
            raise InputError(
                f"the rows cannot be stacked into a batch: {error!r:.200}. For rows of varying length or of other "
                f"types, give {type(self.task).__name__} a method collate(self, rows)."
            ) from error

    def row_losses(self, module: nn.Module, batch: Any, rows: int, task: Task | None = None) -> Tensor:
        """`task` stands in for the model's own."""
        return self._per_row((task or self.task).loss(module, batch), rows, "loss")

    def row_metrics(self, module: nn.Module, batch: Any, rows: int) -> dict[str, Tensor]:
        """With `loss` as the first. Each of the task's methods gets a batch of its own, which it may change."""
        found = {"loss": self.row_losses(module, moved_to(batch, self.device, copy=True), rows)}
        if not isinstance(metrics := self.task.metrics(module, batch), Mapping):
            raise InputError(
                f"{type(self.task).__name__}.metrics gives a {type(metrics).__name__}. It must give a dict, with a "
                "value for each row under each name."
            )
        return found | {str(k): self._per_row(v, rows, f"metrics[{k!r}]") for k, v in metrics.items() if k != "loss"}

    def _per_row(self, values: Any, rows: int, what: str) -> Tensor:
        values = values if isinstance(values, Tensor) or what == "loss" else torch.as_tensor(values)
        if not isinstance(values, Tensor) or values.numel() != rows or values.shape[:1] != (rows,):
            given = f"the shape {tuple(values.shape)}" if isinstance(values, Tensor) else f"a {type(values).__name__}"
            raise InputError(
                f"{type(self.task).__name__}.{what} gives {given} for {rows} rows. It must give one value for each "
                'row: use reduction="none", and average over any other dimensions.'
            )
        return values.reshape(rows).float()

    def forward(self, tensors: dict[str, Tensor], inputs: Tensor, training: bool = False) -> Tensor:
        """A supervised model as a pure function of its trained parameters, for `vmap`. Gives (rows, outputs)."""
        with self.replica(None, training=training) as replica:
            outputs: Tensor = functional_call(replica.module, tensors, (inputs,), tie_weights=False)
        return outputs.reshape(len(inputs), self.spec.outputs).float()

    def frozen(self) -> dict[str, Tensor]:
        state = self.module.state_dict()
        return named(self.layout.frozen, [state[slot.names[0]] for slot in self.layout.frozen])

    def load_frozen(self, tensors: Mapping[str, Tensor]) -> None:
        check_fit(self.layout.frozen, tensors)
        self.module.load_state_dict(tensors, strict=False)
        if self.traits.constants:
            self._idle.clear()  # each has copies of those

    def take_over(self, tensors: Mapping[str, Tensor]) -> Weights:
        """From a whole `state_dict` that an ordinary Flower app has sent. Its frozen tensors become the module's."""
        self.load_frozen({name: tensors[name] for name in self.frozen()})
        return self.layout.weights(tensors)

    def on_cpu(self) -> "Model":
        """The same model with the same weights, computed on the CPU."""
        if is_cpu(self.device):
            return self
        return Model(copy.deepcopy(self.module), self.spec, task=self.task, traits=self.traits, device=CPU)

    def state_dict(self, weights: Weights, *, copy: bool = True) -> dict[str, Tensor]:
        tensors = self.frozen() | self.layout.tensors(weights)
        form, views = torch.contiguous_format, set() if copy else {slot.names[0] for slot in self.layout.parameters}
        return {name: tensors[name].to("cpu", copy=name not in views, memory_format=form) for name in self.layout.names}

    def measure(self) -> Footprint:
        with Stream(0):  # which also lets one thread at a time catch warnings
            return footprint_of(self)

    def train_alone(self, job: Job) -> Trained:
        return train_one(job)

    def with_statistics(self, weights: Weights, rows: Rows, buffers: Sequence[Slot]) -> Weights:
        return with_statistics(self, weights, rows, buffers)
