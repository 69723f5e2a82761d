"""A run's rewards over time. Requests to swap one, and their answers, are files in the run folder."""

import json
import shlex
import time
import uuid
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from contour_rl.data.errors import UserError
from contour_rl.data.folders import delete, read_json, sizes_in, write_whole
from contour_rl.data.s3 import Place
from contour_rl.reward.spec import Reward

HISTORY, REQUESTS = "rewards.json", "requests"


class RewardHistory:
    """Each reward with its source, and the step that it began at. Steps that are taken again get the same ones."""

    def __init__(self, out: Place) -> None:
        self._out = out
        self._entries: list[dict[str, Any]] = []
        self._rewards: list[Reward] = []

    def begin(self, configured: Reward, resuming: bool) -> None:
        """On a resume the record rules, so the config must name a reward in it, from files that it has seen."""
        if resuming or (self._out / HISTORY).is_file():
            self._entries = read_json(self._out / HISTORY)
            self._rewards = list(map(Reward.from_json, self._entries))
        if not resuming and not (len(self._rewards) > 1 and self._knows(configured)):
            self._entries, self._rewards = [], []
            self.add(1, configured)
        elif not self._knows(configured):
            command = shlex.join(["contour-rl", "reward", "set", str(self._out), str(configured)])
            raise UserError(
                f"{self._out} holds a run with another reward, or another source of it: {self._rewards[-1]}. Put it "
                f"back, or first run: {command}"
            )

    def at(self, step: int) -> Reward:
        pairs = zip(self._entries, self._rewards, strict=True)
        return [reward for entry, reward in pairs if entry["from_step"] <= step][-1]

    def add(self, step: int, reward: Reward) -> None:
        self._entries.append({"from_step": step, "time": datetime.now(UTC).isoformat(), **reward.to_json()})
        self._rewards.append(reward)
        write_whole(self._out / HISTORY, json.dumps(self._entries, indent=2).encode())

    def _knows(self, reward: Reward) -> bool:
        rewards = [*self._rewards, *(asked for _, asked in Requests(self._out).pending())]
        sources = {term.source for known in rewards for term in known.terms}
        named = any((known.weights, known.labels) == (reward.weights, reward.labels) for known in rewards)
        return named and all(term.source in sources for term in reward.terms)


class Requests:
    def __init__(self, out: Place) -> None:
        self._folder = out / REQUESTS

    def post(self, reward: Reward) -> str:
        name = f"{time.time_ns()}-{uuid.uuid4().hex[:6]}"
        write_whole(self._folder / f"{name}.json", json.dumps(reward.to_json()).encode())
        return name

    def pending(self) -> Iterator[tuple[str, Reward]]:
        """Oldest first. One that can't be read is refused here."""
        for name in sorted(file.removesuffix(".json") for file in sizes_in(self._folder) if file.endswith(".json")):
            try:
                reward = Reward.from_json(read_json(self._folder / f"{name}.json"))
            except (UserError, KeyError, TypeError) as error:
                self.answer(name, False, f"the request can't be read: {error}")
            else:
                yield name, reward

    def answer(self, name: str, accepted: bool, text: str) -> None:
        write_whole(self._folder / f"{name}.answer", json.dumps([accepted, text]).encode())
        delete(self._folder / f"{name}.json")

    def collect(self, name: str) -> tuple[bool, str] | None:
        """Whether the request was accepted, and in what words, once it has been answered."""
        if not (file := self._folder / f"{name}.answer").is_file():
            return None
        accepted, text = read_json(file)
        delete(file)
        return accepted, text
