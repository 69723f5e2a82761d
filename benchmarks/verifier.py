"""The SSVG paper's check of VSCV, on generated scenes: move the true box away in 20 steps, and shuffle the photos.

    python benchmarks/verifier.py runs/tiny-ssvg/final runs/tiny-ssvg/data --plot docs/verifier.png

It uses the single-target expressions that name a shape. In the others, the rest of the phrase gives the subject away.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from matplotlib import pyplot
from scipy.stats import spearmanr

from contour_rl.data import masks, syntax
from contour_rl.data.sample import Sample
from contour_rl.data.scenes import SHAPES
from contour_rl.data.store import Dataset
from contour_rl.policy import direct
from contour_rl.policy.checkpoint import load_for_inference
from contour_rl.policy.model import Policy
from contour_rl.policy.packing import Query

STEPS = 20


def moved(box: np.ndarray, rng: np.random.Generator) -> np.ndarray | None:
    """From the box to one that just misses it, in a random direction that stays on the photo, if there is one."""
    for direction in rng.permutation([(1, 0), (-1, 0), (0, 1), (0, -1)]):
        path = box + np.linspace(0, 1, STEPS + 1)[:, None] * np.tile(direction * (box[2:] - box[:2]), 2)
        if path.min() >= 0 and path.max() <= 1:
            return path
    return None


@torch.no_grad()
def cosines(policy: Policy, sample: Sample, shown: Sample, boxes: np.ndarray) -> np.ndarray:
    """Of the subject that is rebuilt from each box of the `shown` photo, with each shape's name: [boxes, shapes]."""
    vlim, (parse,) = policy.vlim, syntax.parse([sample.expression])
    reading = vlim([Query(*vlim.look([shown.photo]), sample.expression)])
    refined, phrases = direct.refine(policy, reading, [parse], [0] * len(boxes))
    rebuilt = policy.ssvg.verifier(refined.plain, torch.from_numpy(boxes).float(), phrases)
    names = (vlim.prompter.tokenizer.encode(f" {shape}{'s' * sample.expression.endswith('s')}").ids for shape in SHAPES)
    targets = torch.stack([vlim.words(torch.tensor(ids)).mean(dim=0) for ids in names])
    return (rebuilt @ torch.nn.functional.normalize(targets, dim=-1).T).numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    policy, data, rng = (
        load_for_inference(options.checkpoint, "cpu"),
        Dataset(options.dataset),
        np.random.default_rng(0),
    )
    cases = []
    for sample in data.load(data.split("val")):
        shape = sample.expression.split()[-1].removesuffix("s")
        if shape in SHAPES and len(sample.targets) == 1 and (path := moved(sample.boxes[0], rng)) is not None:
            cases.append((sample, SHAPES.index(shape), path))
    samples, shapes, paths = zip(*cases, strict=True)
    ious = np.mean([masks.box_iou(path[:1], path)[0] for path in paths], axis=0)
    figure, (left, right) = pyplot.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    shuffled = np.roll(np.array(samples, object), len(samples) // 2)
    for label, photos in (("its own photo", samples), ("another photo", shuffled)):
        found = np.array([cosines(policy, *case) for case in zip(samples, photos, paths, strict=True)])
        similarity = found[np.arange(len(found)), :, shapes].mean(axis=0)
        named = 100 * (found.argmax(axis=-1) == np.array(shapes)[:, None]).mean(axis=0)
        left.plot(ious, similarity, ".-", label=label)
        right.plot(ious, named, ".-")
        print(
            f"== {label}, {len(found)} expressions: cosine {similarity[0]:.3f} to {similarity[-1]:.3f}, "
            f"rank correlation {spearmanr(ious, similarity).statistic:.3f}, "
            f"shape named in {named[0]:.1f}% to {named[-1]:.1f}%"
        )
    right.axhline(100 / len(SHAPES), color="grey", linestyle=":", label="chance")
    for axes, label in ((left, "cosine with the true subject"), (right, "right shape among five, %")):
        axes.set(xlabel="IoU of the moved box with the true one", ylabel=label, xlim=(1.02, -0.02))
        axes.legend()
    if options.plot:
        figure.savefig(options.plot, dpi=100)


if __name__ == "__main__":
    main()
