"""The command line's grammar. A command names its function as `module:function`, to be imported when it runs."""

import argparse
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from contour_rl.data.s3 import place


def parse(argv: Sequence[str] | None) -> dict[str, Any]:
    """Options may stand between `key=value` pairs, and submit passes on those that it does not know."""
    parser = _parser()
    known, rest = parser.parse_known_args(argv)
    if "words" in known:
        known.words = rest
    elif "overrides" in known and not any(word.startswith("-") for word in rest):
        known.overrides = [*known.overrides, *rest]
    elif "expressions" in known and not any(word.startswith("-") for word in rest):
        known.expressions += rest
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    return vars(known)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="contour-rl", description="Teach a vision-language model to outline what a phrase refers to."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(to: argparse._SubParsersAction, name: str, target: str, summary: str) -> argparse.ArgumentParser:
        command = to.add_parser(name, help=summary, description=summary)
        command.set_defaults(command=target)
        return command

    demo = add(commands, "demo", "training:demo", "run stage III on generated scenes, with no download")
    demo.add_argument("--out", default="runs/demo", metavar="RUN", help="the run folder (default: %(default)s)")

    data = commands.add_parser("data", help="import, generate or look at a data set")
    actions = data.add_subparsers(required=True, metavar="ACTION")
    importer = add(actions, "import", "datasets:import_", "make a data set from annotations and photos")
    importer.add_argument(
        "sources", nargs="+", type=Path, metavar="SOURCE", help="JSONL, COCO JSON, or a refer, COCO or LabelMe folder"
    )
    importer.add_argument(
        "--images", action="append", default=[], type=Path, metavar="DIR", help="where else photos are; repeatable"
    )
    importer.add_argument("--crowds", choices=["objects", "skip"], help="what iscrowd marks in a tool's export")
    importer.add_argument("--unlabelled", choices=["empty", "skip"], help="what a photo with no labels means there")
    importer.add_argument("--frame", choices=["displayed", "stored"], help="how its rotated photos were labelled")
    importer.add_argument("--split", help="for files that state none (default: from their names, or train)")
    importer.add_argument("--skip-bad", action="store_true", help="count bad records, instead of stopping at the first")
    generator = add(actions, "generate", "datasets:generate", "make a data set of scenes, by default the demo's")
    generator.add_argument("--train", type=_count, metavar="N", help="training scenes, with 8 expressions each")
    generator.add_argument("--val", type=_count, metavar="N", help="validation scenes, with 4 expressions each")
    generator.add_argument("--seed", type=_count)
    for command in (importer, generator):
        command.add_argument("--out", type=place, required=True, metavar="DATASET")
    show = add(actions, "show", "datasets:show", "print a data set's counts, and draw a sheet of its samples")
    show.add_argument("dataset", type=place, metavar="DATASET")
    show.add_argument("--out", type=_local, metavar="PNG", help="where to draw (default: DATASET/sheet.png)")

    sft = add(commands, "sft", "training:sft", "supervised training: stage=1 (grounding) or stage=2 (contours too)")
    train = add(commands, "train", "training:train", "stage III, DECT-GRPO; the same command resumes")
    for command in (sft, train):
        command.add_argument("config", metavar="CONFIG", help="a YAML file, or a preset: tiny, small or paper")
        command.add_argument("--check", action="store_true", help="only test the placement, with two real steps")
    bench = add(commands, "bench", "bench:bench", "time stage III on random weights, beside one rollout at a time")
    bench.add_argument("--size", choices=["tiny", "small", "paper"], default="tiny", help="default: %(default)s")
    bench.add_argument("--boxes", type=int, choices=range(1, 17), default=2, metavar="N", help="an answer (default: 2)")
    bench.add_argument(
        "--side", type=partial(_count, least=32), default=640, metavar="PX", help="of a photo (default: 640)"
    )
    for command in (demo, sft, train, bench):
        command.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="such as steps=100")

    submit = add(commands, "submit", "submit:submit", "run train, sft or eval as a Ray job")
    submit.usage = "%(prog)s [sft|train|eval] ARGUMENTS... --address URL [options]"
    submit.allow_abbrev = False
    submit.set_defaults(words=[])
    submit.add_argument("--address", required=True, metavar="URL", help="Ray's job server, such as http://HEAD:8265")
    submit.add_argument("--runtime-env", type=Path, metavar="FILE", help="Ray's runtime_env, as YAML or JSON")
    submit.add_argument("--detach", action="store_true", help="print the job's id, instead of following its log")
    submit.add_argument("--follow", metavar="JOB", help="follow the log of a job that was submitted before")
    submit.add_argument("--stop", metavar="JOB", help="make a job save and stop")

    status = add(commands, "status", "status:status", "show how a run is going, or how it went")
    reward = commands.add_parser("reward", help="try a reward on a run's rollouts, or swap it into the run")
    actions = reward.add_subparsers(required=True, metavar="ACTION")
    trial = add(actions, "try", "rewards:try_", "score a run's logged rollouts again, with no model")
    swap = add(actions, "set", "rewards:set_", "swap a run's reward at its next step")
    for command in (status, trial, swap):
        command.add_argument("run", type=place, metavar="RUN", help="a run folder")
    for command in (trial, swap):
        command.add_argument("spec", metavar="SPEC", help="such as dect, reward.py:function or 'dect + 0.1 * count'")
    trial.add_argument("--verifier", metavar="CHECKPOINT", help="an SSVG model, for vscv (default: the run's)")
    trial.add_argument(
        "--groups", type=partial(_count, least=1), default=128, metavar="N", help="the newest N (default: 128)"
    )

    evaluate = add(commands, "eval", "evaluate:evaluate", "measure a checkpoint on a data set")
    score = add(commands, "score", "evaluate:score", "measure anyone's predictions on a data set")
    predict = add(commands, "predict", "predict:predict", "outline what phrases refer to, in a photo or a folder")
    for command in (evaluate, predict):
        command.add_argument("checkpoint", metavar="CHECKPOINT", help="a folder such as RUN/final, a hub name, or tiny")
    score.add_argument("predictions", type=Path, metavar="PREDICTIONS", help="a JSONL file, as eval writes")
    for command in (evaluate, score):
        command.add_argument("dataset", type=place, metavar="DATASET")
        command.add_argument(
            "--split", action="append", default=[], help="repeatable (default: all, which is all but training splits)"
        )
    evaluate.add_argument("--true-boxes", action="store_true", help="start from the true boxes: score contours alone")
    evaluate.add_argument("--workers", type=partial(_count, least=1), metavar="N", help="default: one for each GPU")
    evaluate.add_argument("--cluster", metavar="ADDRESS", help="a running Ray cluster: auto, or HOST:PORT")
    predict.add_argument("image", type=Path, metavar="IMAGE", help="a photo, or a folder of them")
    predict.add_argument("expressions", nargs="+", metavar="EXPRESSION", help="in quotes; several share one pass")
    for command in (evaluate, score, predict, trial):
        command.add_argument(
            "--out",
            type=_local if command in (predict, trial) else place,
            metavar="DIR",
            help="default: a new folder in runs/, or none with --json",
        )
    for command in (evaluate, score, predict, trial, status, bench):
        command.add_argument(
            "--json", action="store_true", dest="as_json", help="print one JSON object and nothing else"
        )
    return parser


def _local(text: str) -> Path:
    if "://" in text:
        raise argparse.ArgumentTypeError(f"{text} is not a path on this machine")
    return Path(text)


def _count(text: str, least: int = 0) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least {least}")
    return int(text)
