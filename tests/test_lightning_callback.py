"""PilotCallback, against Lightning itself."""

import copy
import csv
from pathlib import Path

import lightning
import numpy as np
import pytest
import pytorch_lightning
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import (
    BackboneFinetuning,
    Callback,
    EarlyStopping,
    GradientAccumulationScheduler,
    ModelCheckpoint,
    StochasticWeightAveraging,
    Timer,
)
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from scheduler_runs import Run, assert_close, batch, network
from torch.utils.data import DataLoader

from lrpilot import Pilot, PilotLR, param_groups
from lrpilot.control.stored import check_state
from lrpilot.errors import UserError
from lrpilot.integrations.lightning import PilotCallback

pytestmark = pytest.mark.filterwarnings("error:(PilotLR|lrpilot)")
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
    expected, logger = (
        Run(steps=36, steps_per_epoch=12, **controller).run(36).rates,
        CSVLogger(tmp_path),
    )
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
    expected = Run(steps=36, steps_per_epoch=12).run(36).rates
    assert fit(PilotCallback(), module=each_epoch()).rates == expected
    with pytest.warns(UserWarning, match="replaces LinearLR"):
        module = fit(PilotCallback(), module=Module(torch.optim.lr_scheduler.LinearLR))
    assert module.rates == expected


def test_weight_averaging_takes_over_and_resumes(tmp_path, monkeypatch):
    if torch.__version__ < "2.10":  # whose SWALR stores a method in its state
        monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")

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
    assert module.rates == Run(steps=36, steps_per_epoch=12).run(36).rates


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


@pytest.mark.parametrize("order", [1, -1])
def test_a_backbone_is_thawed_at_a_tenth_and_then_ramped(order, tmp_path):
    class Tuned(Module):
        def __init__(self):
            super().__init__()
            self.backbone = self.net[:2]

        def configure_optimizers(self):
            return torch.optim.Adam(param_groups(self.net[2:]))

        def on_train_start(self):  # on a resume, the callback does not thaw it again
            self.backbone.requires_grad_(self.current_epoch > 1)

    def callbacks():
        return [PilotCallback(), BackboneFinetuning(1)][::order]

    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    rates = fit(*callbacks(), saver, module=Tuned(), max_epochs=4).rates
    thawed = np.array(rates[12:]).reshape(3, 12, -1)
    shares = thawed[..., -1] / thawed[..., 0]
    assert_close(shares[0], 0.1, 1e-6)
    assert_close(thawed[1, 0, -1], min(2 * thawed[0, 0, -1], thawed[1, 0, 0]), 1e-6)
    assert_close(shares, shares[:, :1].repeat(12, 1), 1e-6)
    resumed = fit(*callbacks(), module=Tuned(), max_epochs=4, resume="epoch=1.ckpt")
    assert resumed.rates == rates[24:]


def assert_decayed(scheduler, steps):
    assert scheduler.last_epoch == steps
    assert scheduler.total_steps == steps
    assert 0 < scheduler._controller.schedule.shape(steps - 1) < 3 / steps


@pytest.mark.parametrize(
    ("sizes", "limit", "steps"), [({0: 5}, -1, 12), ({1: 2, 3: 5, 9: 1}, -1, 27), ({2: 3}, 30, 30)]
)
def test_a_schedule_of_accumulation_is_planned_for_from_the_start(sizes, limit, steps):
    pilot = PilotCallback()
    fit(pilot, GradientAccumulationScheduler(sizes), max_epochs=4, max_steps=limit)
    assert_decayed(pilot.schedulers[0], steps)
    assert "plan" not in {row["reason"] for row in pilot.schedulers[0].history}


def test_a_change_of_accumulation_that_nothing_announced_is_followed():
    class Doubling(Callback):
        def on_train_epoch_start(self, trainer, module):
            trainer.accumulate_grad_batches = 2**trainer.current_epoch

    fit(pilot := PilotCallback(), Doubling())
    assert_decayed(pilot.schedulers[0], 12 + 6 + 3)


class ByHand(Module):
    """`steps` gives the number of optimizer steps that follow a batch's backward pass."""

    def __init__(self, steps):
        super().__init__()
        self.automatic_optimization, self.steps = False, steps

    def training_step(self, _, index):
        self.manual_backward(super().training_step(_, index))
        for _ in range(self.steps(index)):
            self.optimizers().step()
        if self.steps(index):
            self.optimizers().zero_grad()


@pytest.mark.parametrize(
    ("rule", "steps"),
    [(lambda i: i % 4 == 3, 24), (lambda i: i in (4, 9, 11), 24), (lambda i: 2 * (i > 2), 144)],
)
def test_steps_that_are_taken_by_hand_decay_by_the_end(rule, steps, tmp_path):
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1, every_n_epochs=4)
    module = fit(pilot := PilotCallback(), saver, module=ByHand(rule), max_epochs=8)
    assert pilot.schedulers[0].last_epoch == steps
    rates = np.array(module.rates).max(1)
    assert rates[-1] < 0.2 * rates.max()
    assert steps <= pilot.schedulers[0].total_steps <= 1.05 * steps
    resumed = fit(PilotCallback(), module=ByHand(rule), max_epochs=8, resume="epoch=3.ckpt")
    assert resumed.rates == module.rates[48:]


def test_a_plan_that_the_user_changed_is_left_alone():
    class Shorten(Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                pilot.schedulers[0].replan(100)

    fit(pilot := PilotCallback(), Shorten(), ModelCheckpoint(".", "{epoch}", save_top_k=-1))
    fit(resumed := PilotCallback(), resume="epoch=1.ckpt")
    assert pilot.schedulers[0].total_steps == resumed.schedulers[0].total_steps == 100


def test_two_optimizers_share_the_loss_of_one_backward_pass():
    class Split(Module):
        automatic_optimization = False

        def training_step(self, _, index):
            self.zero_grad()
            self.manual_backward(super().training_step(_, index))
            for optimizer in self.optimizers():
                optimizer.step()

        def configure_optimizers(self):
            hidden = self.net[2].weight
            rest = [weight for weight in self.parameters() if weight is not hidden]
            return [torch.optim.Muon([hidden]), torch.optim.AdamW(rest)]

    fit(pilot := PilotCallback(), module=Split(), max_epochs=1)
    first, second = ([row["loss"] for row in each.history[1:]] for each in pilot.schedulers)
    assert first == second
    assert len(set(first)) == 11


@pytest.mark.parametrize(("name", "monitor"), [("val_loss", None), ("nll", "nll"), (None, None)])
def test_several_validation_loaders_give_their_mean(name, monitor):
    class Twice(Module):
        def validation_step(self, _, index, dataloader_idx):
            key, value = name or f"val/{'ab'[dataloader_idx]}_loss", 1.0 + 3 * dataloader_idx
            self.log(key, value, batch_size=1, add_dataloader_idx=bool(name))

    data = (EPOCH, [DataLoader([0]), DataLoader([0])])
    fit(pilot := PilotCallback(monitor=monitor), module=Twice(), data=data, max_epochs=1)
    assert check_state(pilot.schedulers[0].state_dict())["new_validations"] == [2.5]


class StepTimer(Timer):
    """Each step takes a second."""

    def on_train_start(self, trainer, module):
        self.now = lambda: trainer.global_step

    def time_elapsed(self, stage="train"):
        return getattr(self, "now", int)()


class StopAt(Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop |= trainer.global_step == 12


def every_step(folder):
    return ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=1)


def test_a_time_limit_is_a_pause(tmp_path):
    timer = StepTimer({"seconds": 12})
    module = fit(PilotCallback(decay_on_stop=True), timer, ModelCheckpoint(tmp_path, "paused"))
    assert len(module.rates) == 12
    module.trainer.callbacks.remove(timer)
    module.trainer.fit(module, EPOCH, ckpt_path="paused.ckpt")
    assert module.rates == Run(steps=36, steps_per_epoch=12).run(36).rates


def test_without_a_length_the_time_limit_is_the_end_until_a_resume(tmp_path):
    def run(seconds, resume=None):
        pilot, saver = PilotCallback(total_steps=None), ModelCheckpoint(tmp_path, f"{seconds}")
        fit(pilot, StepTimer({"seconds": seconds}), saver, max_epochs=-1, resume=resume)
        return pilot.schedulers[0].last_epoch, pilot.schedulers[0].finished

    assert (run(8), run(20, "8.ckpt")) == ((10, True), (25, True))


@pytest.mark.parametrize("step", [13, 15])
def test_a_resume_after_any_other_stop_is_the_planned_run(step, tmp_path):
    assert len(fit(PilotCallback(decay_on_stop=True), StopAt(), every_step(tmp_path)).rates) == 15
    fit(pilot := PilotCallback(decay_on_stop=True), resume=f"step={step}.ckpt")
    assert_decayed(pilot.schedulers[0], 36)


def test_the_decay_of_early_stopping_is_resumed_and_scored(tmp_path):
    def run(*callbacks, **options):
        pilot, stopper = PilotCallback(decay_on_stop=True), EarlyStopping("val_loss", patience=1)
        options |= {"data": (DataLoader(range(6)), DataLoader([0])), "check_val_every_n_epoch": 2}
        return fit(pilot, stopper, *callbacks, max_epochs=20, **options)

    for module in (run(every_step(tmp_path)), run(resume="step=26.ckpt")):
        assert module.trainer.callback_metrics["val_loss"] == 1 + 30
        assert module.trainer.check_val_every_n_epoch == 2


class Piloted(Module):
    def configure_optimizers(self):
        return Pilot(self.net, self.trainer.estimated_stepping_batches)


def piloted_loop(steps, *passes, stop=None):
    optimizer = Pilot(model := network(), steps, *passes)
    for x, y in map(batch, range(stop or steps)):
        optimizer.zero_grad()
        (loss := F.mse_loss(model(x), y)).backward()
        optimizer.step(loss=loss)
    return model


def same_weights(one, other):
    return all(map(torch.equal, one.state_dict().values(), other.state_dict().values()))


def test_pilot_equals_a_plain_loop_with_or_without_the_callback_and_resumes(tmp_path):
    assert same_weights(fit(module=Piloted()), piloted_loop(36))
    saver, expected = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1), piloted_loop(36, 12)
    assert same_weights(fit(PilotCallback(), saver, module=Piloted()), expected)
    assert same_weights(fit(PilotCallback(), module=Piloted(), resume="epoch=0.ckpt"), expected)


class Scored(Module):
    """Its loss is best at step 12, and its accuracy at step 24. It keeps what it scored."""

    def __init__(self, length=None, **options):
        super().__init__()
        self.length, self.options, self.scored = length, {"keep_best": True} | options, {}

    def validation_step(self, *args):
        super().validation_step(*args)
        self.log("val_acc", 0.9 - abs(self.global_step - 24) / 100, batch_size=1)
        self.scored[self.global_step] = copy.deepcopy(self.state_dict())

    def configure_optimizers(self):
        return Pilot(self, self.length or self.trainer.estimated_stepping_batches, **self.options)


VALIDATED = (EPOCH, [0])


def assert_scored(module, step, path=None):
    weights = torch.load(path)["state_dict"] if path else module.state_dict()
    torch.testing.assert_close(weights, module.scored[step], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "monitor", "kept"),
    [
        ({"keep_best": False}, {}, 36),
        ({}, {}, 12),
        ({}, {"monitor": "val_acc", "maximize": True}, 24),
        ({"length": 72}, {}, 36),
    ],
    ids=["last", "loss", "accuracy", "paused"],
)
def test_checkpoints_hold_what_was_scored_and_the_best_comes_back_after_them(
    options, monitor, kept, tmp_path
):
    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1)
    at_the_end = ModelCheckpoint(tmp_path / "end", save_top_k=0, save_last=True, every_n_epochs=9)
    callbacks = [PilotCallback(**monitor), saver, at_the_end]
    module = fit(*callbacks, module=Scored(**options), data=VALIDATED)
    for step in (12, 24, 36):
        assert_scored(module, step, f"step={step}.ckpt")
    assert_scored(module, 36, "end/last.ckpt")
    assert_scored(module, kept)
    assert module.trainer.callbacks == callbacks


def test_a_stored_run_goes_on_keeping_its_best_and_not_in_a_checkpoint(tmp_path):
    first = fit(PilotCallback(), every_step(tmp_path), module=Scored(), data=VALIDATED)
    saver, module = ModelCheckpoint(tmp_path, "resumed"), Scored(keep_best=False)
    fit(PilotCallback(), saver, module=module, data=VALIDATED, resume="step=20.ckpt")
    assert_scored(first, 36, "resumed.ckpt")
    assert same_weights(module, first)
    assert_scored(first, 12)


@pytest.mark.parametrize("keep_best", [False, True])
def test_an_early_stop_saves_the_last_weights_before_any_best_come_back(keep_best, tmp_path):
    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1)
    callbacks = PilotCallback(), EarlyStopping("val_loss", patience=2), saver
    module = fit(*callbacks, module=Scored(keep_best=keep_best), data=VALIDATED, max_epochs=9)
    assert_scored(module, 36, "step=36.ckpt")
    assert_scored(module, 12 if keep_best else 36)
    assert not torch.equal(module.scored[12]["net.0.weight"], module.scored[36]["net.0.weight"])


def test_a_time_limit_does_not_bring_the_best_back():
    assert_scored(
        fit(PilotCallback(), StepTimer({"seconds": 24}), module=Scored(), data=VALIDATED), 24
    )


def with_scaler(module, overflows):
    """Options for 16-mixed, in which these steps overflow."""
    weight = module.net[3].weight
    weight.register_hook(lambda g: g * torch.inf if module.global_step in overflows else g)
    scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
    return {"plugins": MixedPrecision("16-mixed", "cpu", scaler)}


@pytest.mark.parametrize("kind", [Module, Scored])
def test_a_run_with_skipped_steps_ends_as_planned(kind):
    options = with_scaler(module := kind(), (0, 20, 34))
    fit(pilot := PilotCallback(), module=module, data=VALIDATED, **options)
    assert_decayed(pilot.schedulers[0], 33)
    assert pilot.schedulers[0].finished
    if kind is Scored:
        assert_scored(module, 12)


def test_the_best_comes_back_though_the_last_step_is_skipped():
    options = with_scaler(module := Scored(), (35,))
    assert_scored(fit(PilotCallback(), module=module, data=VALIDATED, **options), 12)


@pytest.mark.parametrize("scales", [False, True])
@pytest.mark.parametrize("kind", [Module, Piloted])
def test_the_trainers_clipping_is_measured_under_accumulation(kind, scales):
    factors = []

    class Norms(Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            norm = torch.nn.utils.get_total_norm([w.grad for w in module.parameters()])
            factors.extend([norm.item() / 0.01] * bool(norm.isfinite()))

    module, options = kind(), {"gradient_clip_val": 0.01, "accumulate_grad_batches": 3}
    options |= with_scaler(module, (1,)) if scales else {}
    fit(pilot := PilotCallback(), Norms(), module=module, max_epochs=1, **options)
    clipping = pilot.schedulers[0]._controller.band.clipping
    assert 10 < 0.999 * min(factors) < clipping < 1.001 * max(factors)


def test_pilots_options_are_heeded_or_refused():
    module = fit(PilotCallback(), module=Scored(weight_decay=0.2, lr_scale={"net.0": 0}))
    assert same_weights(module.net[0], network()[0])
    assert {group["weight_decay"] for group in module.trainer.optimizers[0].param_groups} == {0.2}
    with pytest.raises(UserError, match=r"keep_best=True, weight_decay=0.2.*configure_optimizers"):
        fit(PilotCallback(keep_best=True, weight_decay=0.2))
    with pytest.raises(UserError, match="monitor="):
        PilotCallback(maximize=True)


def test_a_time_limit_only_pauses_pilot():
    module = fit(PilotCallback(), module=Piloted(), max_time={"seconds": 0.000001})
    assert same_weights(module, piloted_loop(36, 12, stop=module.global_step or 1))


def test_options_that_a_pilot_leaves_unused_are_named():
    with pytest.warns(UserWarning, match="max_lr is unused"):
        fit(PilotCallback(max_lr=0.1), module=Piloted(), max_steps=2)
