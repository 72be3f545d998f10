"""PilotLR in a plain PyTorch loop: a small classifier on the shipped Fashion-MNIST sample."""

import torch
import torch.nn.functional as F
from torch import nn

from lrpilot import PilotLR, param_groups
from lrpilot.data import load_splits


def main(steps: int = 500) -> PilotLR:
    data = load_splits("fashion-mini")
    x, y = torch.tensor(data.train.x) / 255, torch.tensor(data.train.y)
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.Adam(param_groups(model))
    scheduler = PilotLR(optimizer, total_steps=steps)

    for _ in range(steps):
        batch = torch.randint(len(x), (64,))
        loss = F.cross_entropy(model(x[batch]), y[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step(loss)

    for decision in scheduler.history[2::3]:
        print("step {step:4}  rate {lr:.1e}  loss {loss:.3f}".format(**decision))
    guesses = model(torch.tensor(data.test.x) / 255).argmax(1)
    print(f"test accuracy {(guesses.numpy() == data.test.y).mean():.1%}")
    return scheduler


if __name__ == "__main__":
    main()
