"""The training loops."""

import zlib
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from contour_rl.cluster import checks
from contour_rl.cluster.config import SftRun, TrainRun
from contour_rl.cluster.folder import Summary
from contour_rl.cluster.hosts import Hosts, Lost, Unmet, start_hosts
from contour_rl.cluster.learners import Learners
from contour_rl.cluster.pipeline import Pipeline
from contour_rl.cluster.plan import Plan, plan_sft, plan_train
from contour_rl.cluster.referee import Referee
from contour_rl.cluster.rewards import RewardHistory
from contour_rl.cluster.run import Run
from contour_rl.cluster.starting_model import StartingModel
from contour_rl.data.errors import UserError
from contour_rl.data.records import Chunk
from contour_rl.data.sample import photo_runs
from contour_rl.data.syntax import require_parser
from contour_rl.monitor.terminal import say
from contour_rl.policy.manifest import read_config, require_head, require_verifier, settle
from contour_rl.reward.code import Code
from contour_rl.reward.spec import NO_VERIFIER, VSCV, Reward


def train(config: TrainRun, *, check: bool = False, kind: type[Run] = Run) -> Summary:
    """Stage III: DECT-GRPO."""
    require_head(config.model, config.data, contours_for="stage III")
    reward, rule = Reward.parse(config.reward).captured(), Code.named(config.grpo.advantage).captured()

    def attempt(hosts: Hosts, plan: Plan) -> None:
        learners = Learners(hosts, config, plan, run.model, run.meter, rule)
        pipeline = Pipeline(hosts, config, plan, run, rewards, learners, verifier)
        referee = Referee(config, run, pipeline)
        run.resume(learners)
        pipeline.await_start()
        pipeline.publish(run.step)
        referee.begin(checks.log_probs(run, learners, pipeline))

        for step in run.steps(learners, plan):
            referee.consider_swaps(step)
            pipeline.roll_out(step)
            chunks, reports = pipeline.scored(step)
            updating = learners.start_update(step, chunks)
            pipeline.publish(step)
            if plan.staleness and not plan.ranks_roll_out:
                pipeline.roll_out(step + 1)  # Queued now, so that the new weights need not wait for the driver.
            pipeline.attend(updating)
            tally = learners.finish_update(updating)
            referee.review(reports, tally)
        run.finish(learners)
        if check:
            checks.everything(run, learners, pipeline)

    rewards, sources = RewardHistory(config.out), {"grpo.advantage": f"{rule.name} {zlib.crc32(rule.source.encode())}"}
    verifier = None
    if VSCV in reward.terms and not config.scoring.verifier:
        raise UserError(NO_VERIFIER)
    if config.scoring.verifier:
        require_verifier(config.scoring.verifier)
        verifier = StartingModel(config.scoring.verifier)
        sources["scoring.verifier"] = verifier.fingerprint()
    with kind(config, sources, vet=partial(rewards.begin, reward)) as run:
        return _persevere(run, partial(plan_train, config), attempt)


def sft(config: SftRun, *, check: bool = False, kind: type[Run] = Run) -> Summary:
    """Stages I and II."""
    if config.head == "ssvg":
        require_parser()
    if (own := read_config(config.model)).head_steps and own.head != config.head:
        say(f"This run's model gets a new {config.head} head, in the place of the {own.head} head of {config.model}.")
    config = config.model_copy(update={"architecture": settle(config.model, config.architecture)})

    def attempt(hosts: Hosts, plan: Plan) -> None:
        learners = Learners(hosts, config, plan, run.model, run.meter)
        run.resume(learners)
        for step in run.steps(learners, plan):
            samples = run.sample(step)
            chunks = [Chunk(step, slots[0], samples[slots[0] : slots[-1] + 1]) for slots in photo_runs(samples)]
            run.record(learners.finish_update(learners.start_update(step, chunks)))
            run.meter.count(expressions=len(samples))
        run.finish(learners)
        if check:
            checks.everything(run, learners)

    with kind(config, {}) as run:
        return _persevere(run, partial(plan_sft, config), attempt)


def _persevere(run: Run, make_plan: Callable[[int], Plan], attempt: Callable[[Hosts, Plan], None]) -> Summary:
    """After the loss of a rank or a node, go on from the last checkpoint: with fewer GPUs, if they don't come back."""
    with start_hosts(run.config.cluster) as hosts:
        gpus, recovering = run.config.cluster.gpus, False
        full = make_plan(hosts.free_gpus() if gpus is None else gpus)
        while True:
            try:
                with ExitStack() as stack:
                    say(f"The plan: {(plan := full).describe()}.")
                    try:
                        stack.enter_context(hosts.reserve(plan))
                    except Unmet:
                        if not (recovering and 0 < (plan := make_plan(hosts.free_gpus())).gpus < full.gpus):
                            raise
                        say(f"Going on with what is left: {plan.describe()}.")
                        stack.enter_context(hosts.reserve(plan))
                    attempt(hosts, plan)
                return run.summary
            except Lost as lost:
                run.note_failure(lost)
                say("Starting again from the last checkpoint.")
                recovering = True
