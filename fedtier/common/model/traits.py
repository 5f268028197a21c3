"""What one step of training shows about a module: which buffers it leaves alone, and when it draws random numbers."""

from collections.abc import Callable

import msgspec
import torch
from torch import Tensor, nn

from fedtier.common.model.replica import Replica, has_statistics
from fedtier.common.runtime.seeds import draws


class Traits(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """The server finds them and tells the other nodes, which may have no rows to try. The defaults assume nothing."""

    constants: tuple[str, ...] = ()  # buffers that training does not write to, so that they need not travel
    random: bool = True  # the forward pass draws in training
    random_later: bool = True  # the backward pass or the optimiser may draw too
    random_when_scoring: bool = True


def observe(
    replica: Replica, loss: Callable[[], Tensor], step: Callable[[], object], score: Callable[[], object]
) -> Traits:
    """The functions work on `replica`, which is of no use afterwards."""
    module, losses, repeated = replica.module, list[Tensor](), list[nn.Module]()
    replica.set_mode(training=False)
    with torch.no_grad():
        when_scoring = draws(score)

    replica.set_mode(training=True)
    before = {name: (buffer, buffer._version, buffer.clone()) for name, buffer in module.named_buffers()}
    with torch.enable_grad():
        forward = draws(lambda: losses.append(loss()))
        # Gradient checkpointing runs layers again on the way back, and rewinds the generator to do so.
        for layer in module.modules():
            if not isinstance(layer, torch.jit.ScriptModule):
                layer.register_forward_pre_hook(lambda layer, _: repeated.append(layer))
        later = draws(lambda: (losses[0].mean().backward(), step()))  # type: ignore[no-untyped-call]

    def written(name: str) -> bool:
        now, (was, version, values) = module.get_buffer(name), before[name]
        return now is not was or now._version != version or not torch.equal(now, values)

    # A layer may write some buffers only now and then, so one written buffer counts for all that the layer has.
    moving = {name.rpartition(".")[0] for name in before if written(name)}
    moving |= {name for name, layer in module.named_modules() if has_statistics(layer) and layer.training}
    stored = module.state_dict()
    constants = tuple(name for name in before if name in stored and name.rpartition(".")[0] not in moving)
    return Traits(constants, forward or later or when_scoring, later or bool(repeated), when_scoring)
