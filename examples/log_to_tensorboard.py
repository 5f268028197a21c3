"""Log every round of the demo to TensorBoard. To look at it: tensorboard --logdir runs/tensorboard"""

from torch.utils.tensorboard import SummaryWriter

import fedtier


def main(rounds=30):
    with SummaryWriter("runs/tensorboard") as writer:

        def log(line):
            writer.add_scalar("train/loss", line["train_loss"], line["round"])
            for name in ("loss", "accuracy"):
                writer.add_scalar(f"test/{name}", line["metrics"][name], line["round"])
            writer.add_scalars("bytes", line["bytes"], line["round"])

        return fedtier.simulate(settings={"server.rounds": rounds}, on_round=log)


if __name__ == "__main__":
    print(f"accuracy {main().metrics['accuracy']:.3f}")
