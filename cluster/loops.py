"""The training loops."""

from collections.abc import Callable
from typing import TypeVar

from contour_rl.cluster import checks
from contour_rl.cluster.config import SftRun, TrainRun
from contour_rl.cluster.folder import Summary
from contour_rl.cluster.hosts import Hosts, Lost, start_hosts
from contour_rl.cluster.learners import Learners
from contour_rl.cluster.pipeline import Pipeline
from contour_rl.cluster.plan import Plan, plan_sft, plan_train
from contour_rl.cluster.run import Run
from contour_rl.data.records import Chunk
from contour_rl.data.sample import photo_runs
from contour_rl.monitor.terminal import say
from contour_rl.policy.manifest import require_contour_head, settle

Config = TypeVar("Config", SftRun, TrainRun)


def train(config: TrainRun, *, check: bool = False) -> Summary:
    """Stage III: DECT-GRPO."""
    require_contour_head(config.model, config.data)

    def attempt(run: Run, hosts: Hosts, plan: Plan) -> None:
        learners = Learners(hosts, config, plan)
        pipeline = Pipeline(hosts, config, plan, run.note_failure)
        run.resume(learners)
        pipeline.await_start()
        pipeline.publish(run.step, learners.weights())
        checks.log_probs(run, learners, pipeline)

        for step in run.steps(learners):
            for ahead in pipeline.due(step):
                pipeline.roll_out(ahead, run.feed.sample(ahead))
            tally = learners.update(step, pipeline.scored(step))
            pipeline.publish(step, learners.weights())
            run.record(tally, expressions=config.groups_per_step, rollouts=config.rollouts_per_step)
        run.finish(learners)
        if check:
            checks.everything(run, learners, pipeline)

    return _persevere(config, plan_train, attempt)


def sft(config: SftRun, *, check: bool = False) -> Summary:
    """Stages I and II."""
    config = config.model_copy(update={"architecture": settle(config.model, config.architecture)})

    def attempt(run: Run, hosts: Hosts, plan: Plan) -> None:
        learners = Learners(hosts, config, plan)
        run.resume(learners)
        for step in run.steps(learners):
            samples = run.feed.sample(step)
            chunks = [Chunk(step, slots[0], samples[slots[0] : slots[-1] + 1]) for slots in photo_runs(samples)]
            run.record(learners.update(step, chunks), expressions=len(samples))
        run.finish(learners)
        if check:
            checks.everything(run, learners)

    return _persevere(config, plan_sft, attempt)


def _persevere(
    config: Config, make_plan: Callable[[Config, int], Plan], attempt: Callable[[Run, Hosts, Plan], None]
) -> Summary:
    """After the loss of a rank or a node, plan again for what is there, and go on from the last checkpoint."""
    with Run(config) as run, start_hosts(config.cluster) as hosts:
        while True:
            plan = make_plan(config, hosts.free_gpus())
            say(f"The plan: {plan.describe()}.")
            try:
                with hosts.reserve(plan):
                    attempt(run, hosts, plan)
                return run.summary
            except Lost as lost:
                run.note_failure(lost)
                say("Starting again from the last checkpoint.")
