"""Pilot in Lightning. Return any other optimizer, and the callback steers that with PilotLR."""

import lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lrpilot import Pilot, PilotLR
from lrpilot.data import load_splits
from lrpilot.integrations.lightning import PilotCallback


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))

    def training_step(self, batch, batch_index):
        x, y = batch
        return F.cross_entropy(self.net(x), y)

    def validation_step(self, batch, batch_index):
        self.log("val_loss", self.training_step(batch, batch_index))

    def configure_optimizers(self):
        return Pilot(self, self.trainer.estimated_stepping_batches)


def loader(part, shuffle):
    data = TensorDataset(torch.tensor(part.x) / 255, torch.tensor(part.y))
    return DataLoader(data, batch_size=64, shuffle=shuffle)


def main(epochs: int = 2, callbacks=(), **trainer_options) -> PilotLR:
    data, pilot = load_splits("fashion-mini"), PilotCallback()
    trainer = lightning.Trainer(
        max_epochs=epochs,
        callbacks=[pilot, *callbacks],
        devices=1,
        logger=False,
        enable_checkpointing=False,
        **trainer_options,
    )
    trainer.fit(Classifier(), loader(data.train, True), loader(data.val, False))
    print("last decision:", pilot.schedulers[0].history[-1])
    return pilot.schedulers[0]


if __name__ == "__main__":
    main()
