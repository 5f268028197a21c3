"""An ordinary Flower NumPyClient as a device: six of them train under two edges, compressed and screened."""

import torch
from flwr.client import NumPyClient
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import fedtier


def new_model():
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))


class FlowerClient(NumPyClient):
    """Written as Flower's quick-start guides teach it. It knows nothing of fedtier."""

    def __init__(self, rows):
        self.net, self.loader = new_model(), DataLoader(rows, batch_size=32, shuffle=True)

    def get_parameters(self, config):
        return [tensor.numpy() for tensor in self.net.state_dict().values()]

    def fit(self, parameters, config):
        self.net.load_state_dict(dict(zip(self.net.state_dict(), map(torch.tensor, parameters), strict=True)))
        optimizer, hits = torch.optim.SGD(self.net.parameters(), lr=0.1, momentum=0.9), 0
        for x, y in self.loader:
            optimizer.zero_grad()
            logits = self.net(x)
            nn.functional.cross_entropy(logits, y).backward()
            optimizer.step()
            hits += (logits.argmax(1) == y).sum().item()
        rows = len(self.loader.dataset)
        return self.get_parameters({}), rows, {"train_accuracy": hits / rows}


def main(rounds=15):
    torch.manual_seed(0)
    x, y = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(x / 16, dtype=torch.float32), torch.tensor(y))
    test, public, *shares = random_split(digits, [357, 240] + 6 * [200])
    clients, settings = [FlowerClient(share) for share in shares], {"topology.edges": 2, "server.rounds": rounds}
    return fedtier.simulate(new_model(), clients=clients, test=test, public=public, settings=settings)


if __name__ == "__main__":
    result = main()
    print(f"test accuracy {result.metrics['accuracy']:.3f}")
    print(f"the clients' own metrics: {result.summary['client_metrics']}")
