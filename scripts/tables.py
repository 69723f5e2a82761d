"""Metrics as a table."""

from collections.abc import Mapping

from contour_rl.monitor.terminal import print_table

LABELS = {
    "giou": "gIoU",
    "ciou": "cIoU",
    "n_acc": "no-target accuracy",
    "t_acc": "target accuracy",
    **{f"pr{level}": f"precision at IoU 0.{level // 10}" for level in range(50, 100, 10)},
    "instance_f1": "instance F1",
    "boundary_iou": "boundary IoU",
    "box_prec50": "box precision at 0.5",
}


def print_metrics(columns: Mapping[str, Mapping[str, float | None]]) -> None:
    """With two columns, a third gives the change."""
    first = next(iter(columns.values()))
    rows = []
    for key, label in LABELS.items():
        values = [value for column in columns.values() if (value := column[key]) is not None]
        if len(values) == len(columns):
            change = [f"{values[1] - values[0]:+.1f}"] if len(columns) == 2 else []
            rows.append([label, *(f"{value:.1f}" for value in values), *change])
    print_table([f"{first['samples']:,} expressions", *columns, *(["change"] if len(columns) == 2 else [])], rows)
    print(f"Always refusing scores {first['refusal_floor']:.1f} gIoU.")


def print_splits(splits: Mapping[str, Mapping[str, float | None]]) -> None:
    """A row a split, with the main metrics."""
    columns = {"giou": "gIoU", "refusal_floor": "floor", "ciou": "cIoU", "n_acc": "N-acc", "t_acc": "T-acc"}
    columns |= {"pr50": "Pr@.5", "instance_f1": "F1", "boundary_iou": "bound."}
    rows = [
        [split, f"{metrics['samples']:,}", *("-" if metrics[key] is None else f"{metrics[key]:.1f}" for key in columns)]
        for split, metrics in splits.items()
    ]
    print_table(["split", "count", *columns.values()], rows)
    print("The floor is the gIoU of always refusing.")
