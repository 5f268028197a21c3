"""Next-token prediction: a small transformer learns the bytes of Python's reference manual, which Python ships."""

from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

import fedtier

CONTEXT, WIDTH, TOKENS = 32, 48, 128
SETTINGS = {
    "topology.edges": 2,
    "server.rounds": 120,
    "edge.rounds": 1,
    "client.optimizer": "adamw",
    "client.lr": 0.01,
    "client.decay": 0.1,
    "client.schedule": "cosine",
    "client.batch": 16,
    "client.steps": 20,
}


def datasets(rows):
    """The rows of four devices, each from its own part of the manual, and the validation, test and public rows."""
    paragraphs = dict.fromkeys(" ".join(part.split()) for page in topics.values() for part in page.split("\n\n"))
    text = torch.tensor(list(" ".join(paragraphs).encode("ascii", "replace")))  # pages repeat, so each comes once
    windows = text.unfold(0, CONTEXT + 1, CONTEXT + 1)
    parts = [part[torch.randperm(len(part))] for part in windows.chunk(4)]
    sizes = [rows, rows // 4, rows // 2, rows // 20]
    private, *held_out = zip(*(part[: sum(sizes)].split(sizes) for part in parts), strict=True)
    return [TensorDataset(part) for part in private], *(TensorDataset(torch.cat(kind)) for kind in held_out)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(TOKENS, WIDTH), nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout=0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, TOKENS))
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(CONTEXT))

    def forward(self, tokens):
        """Logits of (rows, tokens, positions)."""
        hidden = self.tokens(tokens) + self.positions
        for layer in self.layers:
            hidden = layer(hidden, self.mask, is_causal=True)
        return self.head(hidden).transpose(1, 2)


class NextToken(fedtier.Task):
    def loss(self, model, batch):
        (tokens,) = batch
        return cross_entropy(model(tokens[:, :-1]), tokens[:, 1:], reduction="none").mean(1)

    def metrics(self, model, batch):
        (tokens,) = batch
        return {"accuracy": (model(tokens[:, :-1]).argmax(1) == tokens[:, 1:]).float().mean(1)}


def main(rows=600, settings=SETTINGS, only=("pooled", "fedavgm", "default")):
    torch.manual_seed(0)
    devices, _, test, public = datasets(rows)
    entries = fedtier.compare(
        Transformer(), devices, test, public, task=NextToken(), settings=settings, seeds=1, only=only
    )
    return {entry["name"]: entry["metrics"] for entry in entries}


if __name__ == "__main__":
    for name, metrics in main().items():
        print(f"{name:8} accuracy {metrics['accuracy']:.3f}, loss {metrics['loss']:.3f}")
