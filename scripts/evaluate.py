"""The command eval."""

import json
from itertools import chain
from pathlib import Path

from contour_rl.data.answers import MAX_BOXES
from contour_rl.data.errors import UserError
from contour_rl.data.store import Dataset
from contour_rl.monitor.terminal import track
from contour_rl.policy.config import require_contour_head
from contour_rl.scripts.tables import print_metrics


def evaluate(checkpoint: str, dataset: Path, split: str, true_boxes: bool, as_json: bool) -> None:
    require_contour_head(checkpoint)
    data = Dataset(dataset)
    numbers = data.split(split)
    if unmasked := int((~data.masked[numbers]).sum()):
        raise UserError(f"{unmasked} expressions in {split} have a box but no mask, and the metrics need masks")
    if true_boxes and (crowded := int((data.target_counts[numbers] > MAX_BOXES).sum())):
        raise UserError(
            f"--true-boxes takes at most {MAX_BOXES} targets, and {crowded} expressions in {split} have more"
        )

    from contour_rl.evaluation.batches import batches
    from contour_rl.evaluation.metrics import judge, summarise
    from contour_rl.policy.checkpoint import load_policy
    from contour_rl.policy.device import compute_dtype, default_device
    from contour_rl.policy.inference import predict

    device = default_device()
    policy = load_policy(checkpoint, device, compute_dtype("auto", device))
    judged = (map(judge, batch, predict(policy, batch, true_boxes=true_boxes)) for batch in batches(data, numbers))
    metrics = summarise(list(track(chain.from_iterable(judged), "Evaluating", len(numbers))))
    if as_json:
        print(json.dumps(metrics))
    else:
        print_metrics({split: metrics})
