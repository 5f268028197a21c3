"""A workload made ready for the peers: fedtier's own partition, test rows and initial model, as tensors in one file.

python -m benchmarks.speed_work CONFIG WORK.pt [KEY=VALUE]...
"""

import sys
from pathlib import Path

import torch

from fedtier.common.config.loading import load_settings
from fedtier.simulation.run import load


def main(config: Path, file: Path, overrides: list[str]) -> None:
    simulation = load(load_settings(config, overrides), config.parent)
    settings, trial = simulation.plan.settings, simulation.trial
    client = settings.client
    plain = settings.preset == "fedavg" and client.epochs and not (trial.edges or client.momentum or client.decay)
    assert plain and trial.spec.classes, "the peers do flat FedAvg on classes, by epochs of plain SGD"
    work = {
        "model": simulation.plan.model.module.cpu().requires_grad_(),
        "white": trial.spec.pixel_max,
        "devices": [(rows.x, rows.y) for rows in trial.devices.values()],
        "test": (trial.test.x, trial.test.y),
        "rounds": settings.server.rounds,
        "asked": max(1, round(settings.topology.fraction * len(trial.devices))),
    }
    torch.save(work | {key: getattr(client, key) for key in ("epochs", "batch", "lr")}, file)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
