"""Pilot in a plain PyTorch loop: a small classifier on the shipped Fashion-MNIST sample."""

import torch
import torch.nn.functional as F
from torch import nn

from lrpilot import Pilot
from lrpilot.data import load_splits


def main(steps: int = 500) -> Pilot:
    data = load_splits("fashion-mini")
    x, y = torch.tensor(data.train.x) / 255, torch.tensor(data.train.y)
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = Pilot(model, total_steps=steps, steps_per_epoch=len(x) / 64)

    for _ in range(steps):
        batch = torch.randint(len(x), (64,))
        loss = F.cross_entropy(model(x[batch]), y[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step(loss=loss)

    for decision in optimizer.history[2::3]:
        print("step {step:4}  rate {lr:.1e}  loss {loss:.3f}".format(**decision))
    guesses = model(torch.tensor(data.test.x) / 255).argmax(1)
    print(f"test accuracy {(guesses.numpy() == data.test.y).mean():.1%}")
    return optimizer


if __name__ == "__main__":
    main()
