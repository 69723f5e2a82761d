"""The command submit."""

import shlex
import zlib
from collections.abc import Sequence
from pathlib import Path

import yaml

from contour_rl.cluster.config import SftRun, TrainRun
from contour_rl.cluster.interrupt import Stopped
from contour_rl.cluster.jobs import Jobs
from contour_rl.data.errors import UserError
from contour_rl.monitor.terminal import say
from contour_rl.policy import names
from contour_rl.reward.code import Code
from contour_rl.reward.spec import Reward
from contour_rl.scripts.configs import absolute, load_config, read_yaml
from contour_rl.scripts.parser import parse

CONFIG = "config.yaml"
Job = tuple[list[str], dict[str, str]]
"""A command's arguments, and the files beside it."""


def submit(
    words: Sequence[str], address: str, runtime_env: Path | None, detach: bool, follow: str | None, stop: str | None
) -> None:
    """`words` are a command line of sft, train or eval. With no command in front, it is train's."""
    if [bool(words), bool(follow), bool(stop)].count(True) != 1:
        raise UserError("give one of: a CONFIG or a command to submit, --follow JOB and --stop JOB")
    if words:
        command, *rest = words if words[0] in ("sft", "train", "eval") else ("train", *words)
        arguments, files = _evaluation(rest) if command == "eval" else _training(command, rest)
        environment = read_yaml(runtime_env, typed=True) if runtime_env else {}
    jobs = Jobs(address)
    if stop:
        say(f"{stop} will save and stop." if jobs.stop(stop) else f"{stop} is not running.")
        return
    job = follow or jobs.submit(arguments, files, environment)
    again = f"contour-rl submit --address {shlex.quote(address)} --follow {job}, or --stop {job}"
    if detach:
        print(job)
        say(f"Next: {again}")
        return
    say(f"Following the job {job}. Ctrl-C leaves it running.")
    try:
        jobs.follow(job)
    except KeyboardInterrupt:
        raise Stopped(f"The job goes on. Next: {again}") from None


def _training(command: str, words: Sequence[str]) -> Job:
    """The config is checked here, and travels with its paths made absolute: a job's own folder is temporary."""
    given = parse([command, *words])
    overrides = [*given["overrides"], "cluster.address=auto"]
    source = given["config"]
    run = load_config(SftRun, source, overrides) if command == "sft" else load_config(TrainRun, source, overrides)
    say(f"The run folder will be {run.out}" + ", on the head node." * isinstance(run.out, Path))
    fields, files = run.model_dump(mode="json", exclude_unset=True), {}

    def shipped(code: Code) -> Code:
        if not code.is_file:
            return code
        name = f"code-{zlib.crc32(code.where.encode()):08x}/{Path(code.where).name}"
        files[name] = code.captured().source
        return Code(name, code.name)

    if isinstance(run, TrainRun):
        reward = Reward.parse(run.reward)
        fields["reward"] = str(Reward(reward.weights, tuple(map(shipped, reward.terms))))
        fields.setdefault("grpo", {})["advantage"] = str(shipped(Code.named(run.grpo.advantage)))
    return [command, CONFIG, *["--check"] * given["check"]], files | {
        CONFIG: yaml.safe_dump(fields, allow_unicode=True)
    }


def _evaluation(words: Sequence[str]) -> Job:
    given = parse(["eval", *words])
    if given["out"] is None and not given["as_json"]:
        raise UserError("give --out: a job's own folder is temporary")
    arguments = ["eval", names.absolute(given["checkpoint"]), str(absolute(given["dataset"])), "--cluster=auto"]
    arguments += [f"--split={split}" for split in given["split"]]
    arguments += [f"--workers={given['workers']}"] * bool(given["workers"])
    arguments += [f"--out={absolute(given['out'])}"] if given["out"] else []
    return arguments + ["--true-boxes"] * given["true_boxes"] + ["--json"] * given["as_json"], {}
