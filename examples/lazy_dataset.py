"""One device trains for an epoch on 20 GB of signals that are made up as they are read, and reports its peak memory."""

import resource
import sys
import tempfile

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import Dataset

import fedtier

SAMPLES, PITCHES = 25_000, 4
ROW_BYTES = 4 * SAMPLES
TONES = torch.sin(torch.arange(1, PITCHES + 1)[:, None] * torch.arange(SAMPLES) / 100)


class Signals(Dataset):
    """A faint tone in noise. `bytes_read` counts what has been handed out."""

    def __init__(self, rows, seed):
        self.rows, self.seed, self.bytes_read = rows, seed, 0

    def __len__(self):
        return self.rows

    def __getitem__(self, index):
        noise = torch.rand(SAMPLES, generator=torch.Generator().manual_seed(self.seed + index)) - 0.5
        self.bytes_read += ROW_BYTES
        return noise + 0.01 * TONES[index % PITCHES], index % PITCHES


class Pitch(fedtier.Task):
    def loss(self, model, batch):
        return cross_entropy(model(batch[0]), batch[1], reduction="none")

    def metrics(self, model, batch):
        return {"accuracy": model(batch[0]).argmax(1) == batch[1]}


def main(work):
    """`work` says how much the device trains."""
    torch.manual_seed(0)
    train, test = Signals(20 * 10**9 // ROW_BYTES, seed=0), Signals(400, seed=10**9)
    settings = {"preset": "fedavg", "server.rounds": 1} | work
    with tempfile.TemporaryDirectory() as out:
        result = fedtier.simulate(nn.Linear(SAMPLES, PITCHES), [train], test, task=Pitch(), settings=settings, out=out)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"read {train.bytes_read / 1e9:.2f} of {len(train) * ROW_BYTES / 1e9:.0f} GB")
    print(f"peak memory {peak / 1e6:.0f} MB")
    print(f"accuracy {result.metrics['accuracy']:.3f}")


if __name__ == "__main__":
    main({"client.steps": int(sys.argv[1])} if sys.argv[1:] else {"client.epochs": 1})
