"""PilotTrainer and PilotMixin, against Transformers itself."""

import pytest
import torch
from scheduler_runs import SelfSteering
from transformers import (
    EarlyStoppingCallback,
    GPT2Config,
    GPT2LMHeadModel,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    T5Config,
    T5ForConditionalGeneration,
    TrainerCallback,
)
from transformers.optimization import Adafactor

from lrpilot import Pilot, PilotLR, param_groups
from lrpilot.control.stored import check_state
from lrpilot.errors import UserError
from lrpilot.integrations.transformers import PilotMixin, PilotTrainer

pytestmark = pytest.mark.filterwarnings("error:.*pilot")
TEXT = torch.randint(16, (18, 6), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": row, "labels": row} for row in TEXT]


def gpt():
    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "n_positions": 6, "n_embd": 8, "n_layer": 1, "n_head": 1}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


@pytest.fixture
def build(tmp_path):
    def build(model=None, kind=PilotTrainer, arguments=None, **options):
        quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "use_cpu": True}
        given = {"per_device_train_batch_size": 2, "max_steps": 12, "logging_steps": 1}
        settings = Seq2SeqTrainingArguments(tmp_path, **quiet | given | (arguments or {}))
        return kind(model or gpt(), settings, train_dataset=ROWS, **options)

    return build


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def test_a_short_last_window_gives_the_true_mean_loss(build):
    trainer = build(arguments={"gradient_accumulation_steps": 8, "max_steps": 5})
    trainer.train()
    losses = [entry["loss"] for entry in trainer.pilot.history[1:]]
    assert losses == pytest.approx(logged(trainer, "loss")[:4], rel=1e-3)
    assert max(losses) < 1.1 * min(losses)


def test_roles_keep_the_weight_decay_and_a_resume_is_exact(build, controller, tmp_path):
    def train(steps, resume=None):
        saving = {"save_strategy": "steps", "save_steps": 6, "weight_decay": 0.1}
        trainer = build(arguments=saving | {"max_steps": steps}, pilot_options=controller)
        trainer.train(resume and str(tmp_path / resume))
        return trainer

    unbroken = train(12)
    decays = {group["role"]: group["weight_decay"] for group in unbroken.optimizer.param_groups}
    assert (decays["output"], decays["middle"], decays["bias"]) == (0.1, 0.1, 0.0)
    assert len(set(logged(unbroken, "learning_rate"))) > 6
    assert train(12, "checkpoint-6").pilot.history == unbroken.pilot.history
    longer = train(24, "checkpoint-12").pilot
    assert (longer.last_epoch, longer.finished) == (24, True)
    with pytest.raises(UserError, match="other groups"):
        build(pilot_roles=False).train(str(tmp_path / "checkpoint-6"))


def test_it_says_what_it_overrides_and_refuses_another_scheduler(build):
    trainer = build(arguments={"learning_rate": 2e-4, "lr_scheduler_type": "cosine"})
    with pytest.warns(UserWarning, match="overrides learning_rate, lr_scheduler_type"):
        trainer.create_optimizer_and_scheduler(10)
    optimizer = torch.optim.AdamW((model := gpt()).parameters())
    trainer = build(model, optimizers=(optimizer, torch.optim.lr_scheduler.LinearLR(optimizer)))
    with pytest.raises(UserError, match="given a LinearLR"):
        trainer.train()
    with pytest.raises(UserError, match="Adafactor has no rate"):
        PilotLR(Adafactor(model.parameters()), 10)


def test_the_mixin_fits_a_subclass_with_two_validation_sets(build):
    class Mine(PilotMixin, Seq2SeqTrainer):
        pass

    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 1}
    model = T5ForConditionalGeneration(T5Config(vocab_size=16, decoder_start_token_id=0, **sizes))
    validating = {"eval_strategy": "steps", "eval_steps": 2, "max_steps": 6, "optim": "adafactor"}
    trainer = build(model, Mine, validating, eval_dataset={"a": ROWS[:2], "b": ROWS[2:4]})
    trainer.train()
    trainer.evaluate()
    state = check_state(trainer.pilot.state_dict())
    pairs = zip(logged(trainer, "eval_a_loss"), logged(trainer, "eval_b_loss"), strict=True)
    expected = [(a + b) / 2 for a, b in pairs][:3]
    assert state["validations"] + state["new_validations"] == pytest.approx(expected)


@pytest.mark.parametrize(("decay_on_stop", "steps"), [(False, 12), (True, 15)])
def test_an_early_stop_can_wait_for_the_decay(build, decay_on_stop, steps):
    class Stop(TrainerCallback):
        def on_evaluate(self, args, state, control, **kwargs):
            control.should_training_stop = True

    arguments = {"max_steps": 100, "eval_strategy": "steps", "eval_steps": 12}
    trainer = build(arguments=arguments, eval_dataset=ROWS[:2], decay_on_stop=decay_on_stop)
    trainer.add_callback(Stop())
    trainer.train()
    assert (trainer.state.global_step, trainer.pilot.finished) == (steps, decay_on_stop)


def test_an_optimizer_that_steps_its_own_scheduler_is_given_the_losses(build):
    optimizer = SelfSteering(param_groups(model := gpt()), 12)
    (trainer := build(model, optimizers=(optimizer, None))).train()
    assert trainer.pilot is optimizer.scheduler
    losses = [entry["loss"] for entry in trainer.pilot.history[1:]]
    assert losses == pytest.approx(logged(trainer, "loss")[:11], rel=1e-3)


@pytest.mark.parametrize(("saves", "stop"), [("steps", 12), ("best", 12), ("epoch", 18)])
def test_the_decayed_model_competes_for_the_best(build, saves, stop, tmp_path):
    def train(resume=None):
        every = "epoch" if saves == "epoch" else "steps"
        arguments = {"eval_strategy": every, "eval_steps": 6, "save_strategy": saves}
        arguments |= {"save_steps": 6, "load_best_model_at_end": True, "max_steps": 100}
        arguments |= {"metric_for_best_model": "loss"}
        trainer = build(arguments=arguments, eval_dataset=ROWS, decay_on_stop=True)
        trainer.add_callback(EarlyStoppingCallback(1, early_stopping_threshold=9.0))
        trainer.train(resume)
        return trainer

    trainer, end = train(), stop + -(-stop // 4)
    assert trainer.state.best_model_checkpoint == str(tmp_path / f"checkpoint-{end}")
    assert trainer.evaluate()["eval_loss"] == min(logged(trainer, "eval_loss"))
    assert train(str(tmp_path / f"checkpoint-{stop}")).state.global_step == end


@pytest.mark.parametrize("hook", ["on_step_end", "on_epoch_end"])
def test_a_resume_after_a_time_limit_is_the_planned_run(build, hook, tmp_path):
    def stop(self, args, state, control, **kwargs):
        control.should_training_stop |= state.global_step == 9

    def train(*callbacks, resume=None):
        arguments = {"max_steps": 20, "save_strategy": "steps", "save_steps": 10}
        trainer = build(arguments=arguments, decay_on_stop=True, callbacks=list(callbacks))
        trainer.train(resume and str(tmp_path / resume))
        return trainer.state.global_step, trainer.pilot.last_epoch, trainer.pilot.finished

    assert train(type("Limit", (TrainerCallback,), {hook: stop})) == (12, 12, True)
    assert train(resume="checkpoint-12") == train(resume="checkpoint-10") == (20, 20, True)


def test_a_resume_after_save_only_model_is_the_planned_run(build, tmp_path):
    def train(resume=None):
        saving = {"save_strategy": "steps", "save_steps": 6, "save_only_model": True}
        (trainer := build(arguments=saving)).train(resume and str(tmp_path / resume))
        return trainer

    unbroken, resumed = train(), train("checkpoint-6")
    assert logged(resumed, "learning_rate")[6] == logged(unbroken, "learning_rate")[6]
    assert (resumed.pilot.last_epoch, resumed.pilot.finished) == (12, True)
    (tmp_path / "checkpoint-6" / "scheduler.pt").unlink()
    assert (pilot := train("checkpoint-6").pilot).finished
    assert pilot.last_epoch == 6


def test_one_argument_builds_pilot_which_learns_the_passes_and_resumes(build, tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 6, "gradient_accumulation_steps": 2}
    whole, resumed = (build(arguments=saving, pilot_optimizer=True) for _ in range(2))
    whole.train()
    resumed.train(str(tmp_path / "checkpoint-6"))
    pilot, weights = whole.pilot.optimizer, whole.model.state_dict()
    assert isinstance(pilot, Pilot)
    assert (pilot.finished, whole.pilot.total_steps) == (True, 12)
    assert check_state(whole.pilot.state_dict())["rule"]["steps_per_epoch"] == 5
    assert all(torch.equal(w, pilot.state[w]["average"]) for w in whole.model.parameters())
    torch.testing.assert_close(resumed.model.state_dict(), weights, rtol=0, atol=0)
    whole.train()
    assert whole.pilot.optimizer is not pilot
    assert whole.pilot.last_epoch == 12


def test_pilot_saves_the_weights_worth_keeping_at_an_early_stop(build, tmp_path):
    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_training_stop = control.should_save = state.global_step == 7

    (trainer := build(pilot_optimizer=True, callbacks=[Stop()])).train()
    saved, state = (
        GPT2LMHeadModel.from_pretrained(tmp_path / "checkpoint-7"),
        trainer.optimizer.state,
    )
    for weight, kept in zip(trainer.model.parameters(), saved.parameters(), strict=True):
        assert torch.equal(kept, state[weight]["average"])


def test_pilot_says_what_it_overrides_and_refuses_a_second_optimizer(build):
    trainer = build(arguments={"weight_decay": 0.1}, pilot_optimizer=True)
    with pytest.warns(UserWarning, match=r"Pilot chooses .* overrides weight_decay\. "):
        trainer.create_optimizer_and_scheduler(10)
    optimizer = torch.optim.AdamW((model := gpt()).parameters())
    with pytest.raises(UserError, match="Leave your own one out"):
        build(model, optimizers=(optimizer, None), pilot_optimizer=True)
