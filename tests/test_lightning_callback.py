"""PilotCallback, against Lightning itself."""

import csv
from pathlib import Path

import lightning
import pytest
import pytorch_lightning
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from scheduler_runs import Run, assert_close, batch, network
from torch.utils.data import DataLoader

from lrpilot import PilotLR, param_groups
from lrpilot.errors import UserError
from lrpilot.integrations.lightning import PilotCallback

pytestmark = pytest.mark.filterwarnings("error:PilotLR")
EPOCH = DataLoader(range(12), batch_size=None)


class Steps:
    def __init__(self, schedule=None):
        super().__init__()
        self.net, self.schedule, self.lr, self.rates = network(), schedule, 1e-3, []

    def training_step(self, _, index):
        self.rates.append([group["lr"] for group in self.trainer.optimizers[0].param_groups])
        x, y = batch(self.global_step)
        return F.mse_loss(self.net(x), y)

    def validation_step(self, *_):
        self.log("val_loss", 1.0 + self.global_step, batch_size=1)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(param_groups(self.net), self.lr)
        return ([optimizer], [self.schedule(optimizer)]) if self.schedule else optimizer


class Module(Steps, lightning.LightningModule):
    pass


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trainer(*callbacks, package=lightning, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    saves = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    options = {"max_epochs": 3, "enable_checkpointing": saves, **quiet, **options}
    return package.Trainer(accelerator="cpu", callbacks=list(callbacks), **options)


def fit(*callbacks, module=None, data=(EPOCH,), resume=None, **options):
    trainer(*callbacks, **options).fit(module := module or Module(), *data, ckpt_path=resume)
    return module


def test_the_rates_of_a_plain_loop_are_used_logged_and_resumed(controller, tmp_path):
    expected, logger = Run(steps=36, **controller).run(36).rates, CSVLogger(tmp_path)
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    module = fit(PilotCallback(**controller), saver, logger=logger, log_every_n_steps=6)
    assert module.rates == expected
    with Path(logger.log_dir, "metrics.csv").open() as file:
        logged = [float(row["pilot_lr"]) for row in csv.DictReader(file)]
    assert_close(logged, [max(rates) for rates in expected[5::6]])
    assert fit(PilotCallback(**controller), resume="epoch=0.ckpt").rates == expected[12:]
    fit(longer := PilotCallback(**controller), resume="epoch=2.ckpt", max_epochs=5)
    assert longer.schedulers[0].finished
    assert longer.schedulers[0].last_epoch == 60


def test_it_hands_over_the_true_mean_loss_under_accumulation_and_a_scaler():
    class Constant(Module):
        def training_step(self, *args):
            loss = super().training_step(*args)
            return 3.0 + loss - loss.detach()

    scaled = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64.0))
    fit(pilot := PilotCallback(), module=Constant(), accumulate_grad_batches=5, plugins=scaled)
    assert [entry["loss"] for entry in pilot.schedulers[0].history[1:]] == pytest.approx([3.0] * 8)


def test_the_validation_loss_is_heeded_and_a_wrong_name_refused():
    validated = {"data": (EPOCH, DataLoader([0])), "val_check_interval": 1}
    fit(pilot := PilotCallback(), **validated)
    levels = [entry["level"] for entry in pilot.schedulers[0].history]
    assert max(levels[3:]) <= levels[2]
    with pytest.raises(UserError, match=r"'nll', which is not logged.*val_loss"):
        fit(PilotCallback(monitor="nll"), **validated)


def test_early_stopping_ends_on_a_decayed_model():
    stopper, pilot = EarlyStopping("val_loss", patience=3), PilotCallback(total_steps=None)
    module = fit(pilot, stopper, data=(EPOCH, DataLoader([0])), max_epochs=-1)
    assert pilot.schedulers[0].finished
    assert len(module.rates) == 48 + 12
    assert module.rates[-1][0] < 0.15 * module.rates[47][0]
    assert module.trainer.min_steps is None


def test_a_stream_of_unknown_length_names_max_steps():
    with pytest.raises(UserError, match="max_steps"):
        fit(PilotCallback(), data=(iter(range(20)),))
    assert (
        fit(PilotCallback(), data=(iter(range(20)),), max_steps=9).rates
        == Run(steps=9).run(9).rates
    )


def test_a_scheduler_of_the_modules_own():
    def each_epoch():
        return Module(lambda optimizer: PilotLR(optimizer, 36))

    with pytest.raises(UserError, match="PilotCallback"):
        fit(module=each_epoch())
    expected = Run(steps=36).run(36).rates
    assert fit(PilotCallback(), module=each_epoch()).rates == expected
    with pytest.warns(UserWarning, match="replaces LinearLR"):
        module = fit(PilotCallback(), module=Module(torch.optim.lr_scheduler.LinearLR))
    assert module.rates == expected


def test_weight_averaging_takes_over_and_resumes(tmp_path):
    def averaging():
        return StochasticWeightAveraging(1e-3, swa_epoch_start=2, annealing_epochs=1)

    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    module = fit(pilot := PilotCallback(), averaging(), saver, max_epochs=4)
    assert 0 < pilot.schedulers[0].last_epoch < 48
    resumed = fit(averaging(), PilotCallback(), max_epochs=4, resume="epoch=2.ckpt")
    assert module.rates[-1][0] == resumed.rates[-1][0] == pytest.approx(1e-3)


def test_the_rate_finder_leaves_the_run_as_it_was():
    fitter, module = trainer(PilotCallback()), Module()
    Tuner(fitter).lr_find(module, EPOCH, num_training=15)
    module.rates.clear()
    fitter.fit(module, EPOCH)
    assert module.rates == Run(steps=36).run(36).rates


def test_a_second_fit_plans_for_the_steps_that_are_left():
    fitter, module = trainer(pilot := PilotCallback(), max_epochs=1), Module()
    fitter.fit(module, EPOCH)
    fitter.fit_loop.max_epochs = 3
    fitter.fit(module, EPOCH)
    assert (pilot.schedulers[0].last_epoch, pilot.schedulers[0].finished) == (24, True)


def test_manual_optimization_gives_each_optimizer_its_own_loss():
    class Pair(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.nets = torch.nn.ModuleList([network(), network()])

        def training_step(self, index):
            x, y = batch(index)
            for offset, net, optimizer in zip((0, 50), self.nets, self.optimizers(), strict=True):
                optimizer.zero_grad()
                self.manual_backward(offset + F.mse_loss(net(x), y))
                optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.Adam(net.parameters()) for net in self.nets]

    fit(pilot := PilotCallback(), module=Pair(), max_steps=48)
    assert [(each.last_epoch, each.finished) for each in pilot.schedulers] == [(24, True)] * 2
    first, second = (scheduler.history[1]["loss"] for scheduler in pilot.schedulers)
    assert second == pytest.approx(first + 50)


def test_under_lightnings_other_name():
    class Other(Steps, pytorch_lightning.LightningModule):
        pass

    module = fit(PilotCallback(), module=Other(), package=pytorch_lightning, max_epochs=1)
    assert module.rates == Run(steps=12).run(12).rates
