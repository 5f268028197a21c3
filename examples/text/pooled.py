"""The reference: the same model, trained on all the rows in one place by an ordinary PyTorch loop."""

import argparse
from pathlib import Path

import torch
from classifier import Classifier, Classify, read_csv
from torch.utils.data import DataLoader

DATA = Path(__file__).parent / "data"


def pooled(epochs=3, lr=0.01):
    """The validation and the test accuracy."""
    torch.manual_seed(0)
    model, task = Classifier().train(), Classify()
    rows = [row for path in [DATA / "public.csv", *sorted(DATA.glob("devices/*"))] for row in read_csv(path)]
    batches = DataLoader(rows, 16, shuffle=True, collate_fn=task.collate)
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad])
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, epochs * len(batches), pct_start=0.1)
    for _ in range(epochs):
        for batch in batches:
            optimizer.zero_grad()
            task.loss(model, batch).mean().backward()
            optimizer.step()
            schedule.step()

    @torch.no_grad()
    def accuracy(name):
        batches = DataLoader(read_csv(DATA / f"{name}.csv"), 64, collate_fn=task.collate)
        return torch.cat([task.metrics(model.eval(), batch)["accuracy"] for batch in batches]).float().mean().item()

    return {name: accuracy(name) for name in ("validation", "test")}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--lr", type=float, default=0.01)
    for name, accuracy in pooled(**vars(parser.parse_args())).items():
        print(f"{name} accuracy {accuracy:.3f}")
