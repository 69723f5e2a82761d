"""A plan's seats, as a Ray placement group."""

import time
from typing import Any

import ray
from ray.util import placement_group, placement_group_table, remove_placement_group

from contour_rl.cluster.hosts import Unmet
from contour_rl.cluster.plan import Plan
from contour_rl.monitor.terminal import say

GRACE_SECONDS = 10
"""Ray takes a moment to place a group, and to free what the last one held."""


def alive_nodes() -> set[str]:
    return {node["NodeID"] for node in ray.nodes() if node["Alive"]}


def _cores(node: dict[str, Any]) -> int:
    """A private Ray is told of more CPUs than there are, and has the real count as a label."""
    return int(node["Labels"].get("cores") or node["Resources"].get("CPU", 0))


class Seats:
    def __init__(self, plan: Plan, wait_seconds: float) -> None:
        """Ranks on GPUs are packed, for their collectives. Without GPUs, workers are spread, for the cores."""
        bundles = [{"CPU": 1.0, "GPU": 1.0} if seat < plan.gpus else {"CPU": 1.0} for seat in range(plan.seats)]
        self.plan, self.group = plan, placement_group(bundles, "PACK" if plan.gpus else "SPREAD")
        try:
            self._await(wait_seconds)
        except BaseException:
            self.close()
            raise
        placed = placement_group_table(self.group)["bundles_to_node_id"]
        self.nodes: list[str] = [placed[seat] for seat in range(plan.seats)]
        self._records = {node["NodeID"]: node for node in ray.nodes()}

    def close(self) -> None:
        remove_placement_group(self.group)

    def address(self, seat: int) -> str:
        return self._records[self.nodes[seat]]["NodeManagerAddress"]

    def threads(self, seat: int) -> int:
        """An equal share of its node's cores."""
        node = self.nodes[seat]
        return max(1, _cores(self._records[node]) // self.nodes.count(node))

    def capacity(self) -> tuple[int, int]:
        """The cluster's real cores and its GPUs, less those that other jobs hold."""
        total, free = ray.cluster_resources(), ray.available_resources()
        own = {"CPU": self.plan.seats, "GPU": self.plan.gpus}
        taken = {kind: max(0, total.get(kind, 0) - free.get(kind, 0) - own[kind]) for kind in own}
        cores = sum(_cores(node) for node in ray.nodes() if node["Alive"])
        return int(cores - taken["CPU"]), int(total.get("GPU", 0) - taken["GPU"])

    def lost_nodes(self) -> list[str]:
        alive = alive_nodes()
        return sorted({self.address(seat) for seat, node in enumerate(self.nodes) if node not in alive})

    def _await(self, seconds: float) -> None:
        fits = not self._missing(ray.cluster_resources())
        if self.group.wait(GRACE_SECONDS if fits else 0.1):
            return
        lack = self._missing(ray.available_resources()) or "a node with both a GPU and a core free"
        problem = f"the plan is {self.plan.describe()}, and the cluster lacks {lack}"
        if seconds:
            say(f"Waiting up to {seconds:.0f} s for resources: {problem}.")
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            if self.group.wait(1):  # In short spells, so that Ctrl-C is heard.
                return
        raise Unmet(problem + (": add them, ask for fewer workers, or raise cluster.wait_seconds" if seconds else ""))

    def _missing(self, resources: dict[str, float]) -> str:
        needs = (
            (kind, need, int(resources.get(kind, 0)))
            for kind, need in (("GPU", self.plan.gpus), ("CPU", self.plan.seats))
        )
        return " and ".join(f"{need - own} of its {need} {kind}s" for kind, need, own in needs if own < need)
