import numpy as np
import pytest
import torch
from torch import nn

from fedtier.common.training.job import Job
from fedtier.common.training.optimizers import LightOptimizer


@pytest.mark.parametrize("decay", [0.0, 0.1])
@pytest.mark.parametrize(("name", "momentum"), [("sgd", 0.0), ("sgd", 0.9), ("adam", 0.0), ("adamw", 0.0)])
def test_it_steps_as_torch_optim_does_also_where_a_parameter_sits_a_step_out(name, momentum, decay):
    rng = np.random.default_rng(0)
    start = torch.from_numpy(rng.normal(size=(2, 37)).astype(np.float32))
    ours, theirs = ([nn.Parameter(line.clone()) for line in start] for _ in range(2))
    light = LightOptimizer(ours, Job(None, None, None, [], 0.1, momentum=momentum, decay=decay, optimizer=name))
    kind = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[name]
    plain = kind(theirs, 0.1, weight_decay=decay, **({"momentum": momentum} if momentum else {}))
    for used in [(0,), (0, 1), (), (1,), (0, 1)]:
        gradients = torch.from_numpy(rng.normal(size=(2, 37)).astype(np.float32))
        for optimizer, parameters in ((light, ours), (plain, theirs)):
            for place, parameter in enumerate(parameters):
                parameter.grad = gradients[place].clone() if place in used else None
            with torch.no_grad():
                optimizer.step()
    torch.testing.assert_close(ours, theirs)
