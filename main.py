"""Trains a controller: reads the flags, checks everything, and launches the workers."""

from __future__ import annotations

import contextlib
import gc
import sys
import time
from typing import TYPE_CHECKING, Any

from lrpilot.envs import ENV_IDS, PILOT
from lrpilot.errors import UserError, exit_on_user_error, refuse
from lrpilot.flags import FlagParser
from lrpilot.run.processes import forking_context, resume_collecting
from lrpilot.run.settings import GROUPS, Settings
from lrpilot.terminal import StatusLine

# torch is imported inside the functions, so that --help answers at once.
if TYPE_CHECKING:
    from torch.optim import Optimizer

    from lrpilot.run.plan import Plan
    from lrpilot.run.run import Outcome
    from model import ActorCritic


def build_model(args: Settings, plan: Plan | None = None) -> ActorCritic:
    """Making the environment once, here, also checks the task and prepares its data.

    What was understood of them, and of the target, is noted in the `plan`.
    """
    import torch

    from environment import create_env
    from lrpilot.checkpoint import names_for
    from lrpilot.run.survey import survey
    from lrpilot.tasks.user_code import trainer_modules_kept
    from model import MODELS

    with trainer_modules_kept(), create_env(args.env, args) as env:
        shape, actions = env.observation_space.shape or (), env.action_space
        if plan is not None and args.env in ENV_IDS:
            survey(plan, env.unwrapped.batch)  # type: ignore[attr-defined]
    names = names_for(args.env, args.controls, plan.loaded if plan and args.load else None)
    inputs = len(names["features"]) if names else shape if len(shape) > 1 else shape[0]
    names["forgets"] = not args.memory
    torch.manual_seed(args.seed)
    model = MODELS[args.model](inputs, actions, args.hidden_size, args.workers, **names)
    if args.env == PILOT:
        model.actor.set_std(0.27)  # its actions compound, so a little noise explores a long way
    return model.share_memory()


def build_optimizers(args: Settings, model: ActorCritic) -> list[Optimizer]:
    """One for all workers, or one each. Even those lie in shared memory, to be saved from here."""
    from shared_optim import SharedAdam, SharedRMSprop

    def build() -> Optimizer:
        direct = model.direct_weights
        slow = [p for p in model.parameters() if all(p is not own for own in direct)]
        groups: Any = [{"params": weights} for weights in (slow, direct) if weights]
        if args.optimizer == "RMSprop":
            return SharedRMSprop(groups, args.lr, eps=args.opt_eps)
        settings: dict[str, Any] = {"amsgrad": args.amsgrad, "fused": True}
        return SharedAdam(groups, args.lr, args.betas, args.opt_eps, **settings)

    return [build() for _ in range(1 if args.shared_optimizer else args.workers)]


def launch(given: dict[str, Any], problems: list[str], line: StatusLine | None = None) -> Outcome:
    """A whole run. `lrpilot.fit` gives a `line` of its own, in place of the terminal's."""
    started = time.monotonic()
    if not problems:
        forking_context(heavy=given.get("env", PILOT) in ENV_IDS)

    gc.disable()
    from lrpilot.run.cluster import join_cluster
    from lrpilot.run.plan import plan_run
    from lrpilot.run.run import Outcome, Run
    from test import test
    from train import train

    with contextlib.ExitStack() as held:
        held.callback(gc.enable)  # if the run is refused
        cluster = held.enter_context(join_cluster())
        plan = plan_run(given, cluster, held)
        args, problems, plan.from_python = plan.args, problems + plan.problems, line is not None
        if plan.finished:
            print(f"This job has already finished, so {args.latest_path} is left as it is.")
            return Outcome()
        preparing = time.monotonic()
        try:
            # A run that will be refused downloads nothing, and may not know its own task.
            model = None if problems and (args.download or args.load) else build_model(args, plan)
        except UserError as error:
            problems.append(str(error))
        # A first download or decoding is not training.
        started += time.monotonic() - preparing - plan.timing_seconds
        refuse(cluster.all_problems(problems))
        assert model is not None
        optimizers = build_optimizers(args, model)
        resume_collecting()
        run = Run(plan, model, optimizers, cluster, started, line or StatusLine())
        return run.execute(train, test)


def main() -> int:
    parser = FlagParser("Train a controller that sets another network's learning rate.", *GROUPS)
    return int(launch(*parser.read()).failure is not None)


if __name__ == "__main__":
    sys.exit(exit_on_user_error(main))
