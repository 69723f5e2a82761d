"""The training loops."""

from contour_rl.cluster.config import SftRun, TrainRun
from contour_rl.cluster.folder import Summary
from contour_rl.cluster.hosts import start_hosts
from contour_rl.cluster.placement import choose_engine, place
from contour_rl.cluster.run import Run
from contour_rl.cluster.teams import Learners, Rewards, Rollouts
from contour_rl.monitor.terminal import say
from contour_rl.policy.manifest import require_contour_head, settle


def train(config: TrainRun) -> Summary:
    """Stage III: DECT-GRPO."""
    require_contour_head(config.model, config.data)
    with Run(config) as run, start_hosts(config.cluster) as hosts:
        placement = place(hosts.gpus, config.learner.workers, config.rollout.workers)
        engine = choose_engine(config, placement)
        learners = Learners(hosts, config, placement.learner_gpus)
        rollouts = Rollouts(hosts, config, placement.rollout_gpus, engine)
        rewards = Rewards(hosts, config)

        run.resume(learners)
        rollouts.publish(run.step, learners.weights())
        gap = rollouts.check_against(learners, run.sample(run.step + 1))
        say(f"The {engine} engine's log-probs are {gap:.1e} from the learner's.")

        for step in run.steps(learners):
            samples = run.sample(step)
            groups, views = rollouts.roll_out(step, samples)
            scores = rewards.score(groups)
            tally = learners.update(step, list(zip(groups, views, scores, strict=True)))
            rollouts.publish(step, learners.weights())
            run.record(tally, expressions=len(samples), rollouts=len(samples) * config.rollout.rollouts_per_group)
        return run.finish(learners)


def sft(config: SftRun) -> Summary:
    """Stages I and II."""
    config = config.model_copy(update={"architecture": settle(config.model, config.architecture)})
    with Run(config) as run, start_hosts(config.cluster) as hosts:
        learners = Learners(hosts, config, place(hosts.gpus, config.learner.workers).learner_gpus)
        run.resume(learners)
        for step in run.steps(learners):
            samples = run.sample(step)
            run.record(learners.update(step, samples), expressions=len(samples))
        return run.finish(learners)
