"""What follows the training: the final test chooses a result, and the verdict says its worth."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lrpilot import checkpoint
from lrpilot.envs import ENV_IDS
from lrpilot.errors import UserError
from lrpilot.run import verdict
from lrpilot.run.children import Children
from lrpilot.run.jobs import JobPool
from lrpilot.run.journal import DIVERGING, Journal
from lrpilot.run.plan import Plan
from lrpilot.run.progress import Phase
from lrpilot.run.settings import Settings

_SLACK_SECONDS = 3.0  # to stop the workers, and to start the verdict's
_MARGIN = 1.25  # on a run of the target, which was timed by a few steps
# Is told the stage and when all should be over. Returns False once the run is cut short.
Tend = Callable[[str, float | None], bool]


class Ending:
    def __init__(self, args: Settings, plan: Plan, journal: Journal, start: dict[str, Any]) -> None:
        self.args, self.journal, self.progress, self.start = args, journal, journal.progress, start
        self.has_verdict = args.env in ENV_IDS and 0 not in (args.verdict_seeds, args.verdict_runs)
        self.judges, self.target, self.estimate = (
            verdict.judges_for(args),
            plan.target,
            plan.estimate,
        )
        self.verdict: dict[str, Any] = {}

    @property
    def result(self) -> Path | None:
        """The best checkpoint if it is this command's work, else the latest if that is."""
        if not self.progress.has_learned or self.verdict.get("outcome") == "diverged":
            return None
        return self.args.best_path if self.journal.saved_best else self.args.latest_path

    def plan(self) -> tuple[tuple[str, ...], int, float]:
        """The verdict's entrants and seeds, and the seconds that it and the final test take."""
        args = self.args
        if args.env not in ENV_IDS or not (pace := self.progress.pace):
            return *verdict.size_for(args, 0), 0.0
        alone = pace / math.sqrt(args.num_envs)  # an episode gains from company, but is not free
        by_time = self.progress.max_seconds * args.workers / alone
        if (episodes := min(by_time, self.progress.max_episodes)) == math.inf:
            episodes = self.progress.spent()["episodes"]
        entrants, seeds = verdict.size_for(args, episodes)
        tests = args.test_episodes * (1 + (args.load and self.progress.best_score is None))
        # The first seed's baselines play beside the final test.
        playing = 1.1 * alone * math.ceil((len(entrants) * (seeds - 1) + 1) / self.judges)
        if self.target and self.estimate:
            playing = _MARGIN * self.estimate.verdict_seconds
        return entrants, seeds, _SLACK_SECONDS + 1.1 * alone * tests + playing * self.has_verdict

    def hold(self, children: Children, tend: Tend) -> None:
        if self.journal.diverged == self.journal.episodes > 0:
            self._conclude(verdict.no_result("diverged", f"Every episode diverged. {DIVERGING}"))
        elif not self.progress.has_learned:
            cure = "Give it a larger budget" + ", or fewer --steps" * self.has_verdict
            message = f"Nothing was trained: the run ended before its first update. {cure}."
            self._conclude(verdict.no_result("untrained", message))
        elif not self.has_verdict:
            self.journal.say("Running the final test.")
            self._final_test(children, tend, None)
        else:
            self.journal.say("Running the final test and the verdict. Ctrl-C skips them.")
            try:
                self._contest(children, tend)
            except Exception as error:  # it runs the user's code, and the run is still to be saved
                cause = error if isinstance(error, UserError) else repr(error)
                self._conclude(verdict.no_result("failed", f"The verdict failed: {cause}"))

    def _final_test(self, children: Children, tend: Tend, end: float | None) -> None:
        self.progress.phase = Phase.FINAL_TEST
        while children.running and tend("final test", end):
            pass

    def _contest(self, children: Children, tend: Tend) -> None:
        args, (entrants, seeds, seconds), now = self.args, self.plan(), time.monotonic()
        limit = now + self.progress.max_seconds - self.progress.spent()["seconds"] - 1
        with JobPool(self.judges) as pool:
            contest = verdict.Contest(args, pool, checkpoint.actor_of(self.start), entrants, seeds)
            self._final_test(children, tend, end := now + seconds - _SLACK_SECONDS)
            if not tend("verdict", end):
                return
            assert self.result is not None
            contest.enter_trained(checkpoint.actor_of(checkpoint.load(self.result)))
            while pool.pending:
                if not tend(
                    f"verdict, {len(contest.results)} of {len(entrants) * seeds} runs", end
                ):
                    return
                contest.collect(0)
                enough = len(contest.whole_seeds) >= 2 and not args.verdict_seeds
                if time.monotonic() > limit and (enough or self.target):  # a target may take hours
                    break
        if not contest.whole_seeds:
            message = "No verdict: --max-time ran out before the target's first seed. Give it more."
            self._conclude(verdict.no_result("unfinished", message))
            return
        record = contest.record(self.target, self.progress.spent()["cpu_seconds"])
        if self.target and record["seeds"] < seeds:
            record["message"] += f" --max-time ran out after {record['seeds']} of {seeds} seeds."
        self._conclude(record)

    def _conclude(self, record: dict[str, Any]) -> None:
        self.verdict = record
        if self.args.env in ENV_IDS:
            self.journal.record("verdict", **record)
        else:
            self.journal.say(record["message"], "yellow")
