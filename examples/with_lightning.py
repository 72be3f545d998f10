"""PilotLR in Lightning, which calls `step()` itself: hand the loss over with `observe`."""

import lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lrpilot import PilotLR
from lrpilot.data import load_splits


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))

    def training_step(self, batch, batch_index):
        x, y = batch
        loss = F.cross_entropy(self.net(x), y)
        self.lr_schedulers().observe(loss)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        scheduler = PilotLR(optimizer, total_steps=self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def main(epochs: int = 2, **trainer_options) -> PilotLR:
    train = load_splits("fashion-mini").train
    data = TensorDataset(torch.tensor(train.x) / 255, torch.tensor(train.y))
    trainer = lightning.Trainer(
        max_epochs=epochs, devices=1, logger=False, enable_checkpointing=False, **trainer_options
    )
    trainer.fit(Classifier(), DataLoader(data, batch_size=64, shuffle=True))
    scheduler = trainer.lr_scheduler_configs[0].scheduler
    print("last decision:", scheduler.history[-1])
    return scheduler


if __name__ == "__main__":
    main()
