"""The server's part in differential privacy: the settings that follow from ε, the first model, and the ε spent."""

import math
from collections.abc import Mapping

import numpy as np
from torch import nn

from fedtier.common.compression.update import Weights
from fedtier.common.config.settings import LEAST_CLIP, MOST_CLIP, Settings
from fedtier.common.errors import InputError
from fedtier.common.model.alarms import alarm_share
from fedtier.common.model.model import Model
from fedtier.common.privacy.accounting import cost_of_answer, epsilon_of
from fedtier.common.privacy.clipping import gradient_lengths
from fedtier.common.privacy.guarantee import Guarantee
from fedtier.common.privacy.public_basis import whitened_basis
from fedtier.common.task.examples import Pools, joined
from fedtier.common.task.spec import TaskSpec
from fedtier.common.training.baselines import trained_alone

CLIP_SHARE = 0.4  # of the mean gradient on the public rows, before they are learnt. Less makes a model overconfident
PLAIN_CLIP = 1.0  # with no rows to measure on
Tallies = Mapping[str, Mapping[str, int]]  # by node, the count of each verdict


def for_privacy(settings: Settings, model: Model, pools: Pools, *, warm: bool) -> tuple[Settings, Weights | None]:
    """Fill in the clip and the answers. If `warm`, also train a first model on the public rows, at no cost in ε."""
    privacy = settings.privacy
    if not privacy.epsilon:
        return settings, None
    _check_layers(model)
    clip, start = privacy.clip, None
    if len(pools.server_held):  # the public rows have labels
        public = joined(pools.parts)
        if warm:  # a threshold for alarms needs rows that the model has not seen
            start = trained_alone(model, pools.shared if alarm_share(settings) else public, settings, "public-only")
        if not clip:
            basis = whitened_basis(settings, model, model.initial, pools.shared)
            usual = np.mean(gradient_lengths(model, model.initial, public, basis))
            clip = float(f"{CLIP_SHARE * usual:.1g}")
    clip = clip if clip and LEAST_CLIP <= clip <= MOST_CLIP else PLAIN_CLIP
    return settings.with_values({"privacy.clip": clip, "privacy.answers": privacy.answers or _asks(settings)}), start


def _asks(settings: Settings) -> int:
    """How often a device is asked. Where that is left to chance, a few devices will run out before the end."""
    rounds, share = settings.device_rounds, settings.topology.fraction
    return min(rounds, math.ceil(rounds * share + math.sqrt(rounds * share * (1 - share))))


def _check_layers(model: Model) -> None:
    """A frozen BatchNorm layer that stays in `eval()` treats each row alone, and its statistics are constants."""
    mixing = [
        name
        for name, layer in model.module.named_modules()
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) and not layer.track_running_stats
    ]
    if names := mixing or [slot.names[0] for slot in model.layout.buffers]:
        raise InputError(
            f"privacy.epsilon cannot train this model: training changes {names[0]!r} other than by a gradient, "
            "which no clipping bounds. In place of BatchNorm use GroupNorm or LayerNorm, or freeze it in eval()."
        )


def guarantee_after(settings: Settings, spec: TaskSpec, devices: Tallies, edges: Tallies) -> Guarantee | None:
    """A device counts as charged whenever it was asked, or may have been by an edge that gave no account."""
    privacy, spent = settings.privacy, None
    if privacy.epsilon:
        asked = max((sum(tally.values()) for tally in devices.values()), default=0)
        unheard = max((_unheard(tally) for tally in edges.values()), default=0)
        answers = min(privacy.answers or 0, asked + unheard * settings.edge.rounds)
        spent = min(privacy.epsilon, round(epsilon_of(answers * cost_of_answer(privacy), privacy.delta), 6))
    continues = settings.model.start is not None or settings.data.schema is not None
    found = (spent, privacy.delta, privacy.unit, privacy.trust, privacy.group, settings.data.group or "")
    return Guarantee(*found, spec.schema.has_windows, continues) if privacy.is_on else None


def _unheard(tally: Mapping[str, int]) -> int:
    return sum(count for said, count in tally.items() if said.startswith(("missing", "failed", "malformed")))
