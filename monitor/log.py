"""A run's figures, step by step: metrics.jsonl and TensorBoard."""

import io
import json
import os
import time
from collections.abc import Mapping
from pathlib import Path

from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.event_file_writer import EventFileWriter


class MetricsLog:
    def __init__(self, folder: Path, resumed_step: int) -> None:
        """Forget the steps after `resumed_step`: they will be taken again."""
        self._rows = (folder / "metrics.jsonl").open("a+b", buffering=0)
        self._rows.seek(0)
        self._rows.truncate(sum(map(len, self._rows.read().splitlines(keepends=True)[:resumed_step])))
        self._events = EventFileWriter(str(folder / "tensorboard"), flush_secs=5)
        self._event(resumed_step and resumed_step + 1, session_log=SessionLog(status=SessionLog.START))

    def append(self, step: int, figures: Mapping[str, float]) -> None:
        self._rows.write(json.dumps({"step": step, **figures}).encode() + b"\n")

    def note(self, step: int, name: str, text: str) -> None:
        self._event(step, summary=text_pb(name, text))

    def plot(self, step: int, figures: Mapping[str, float]) -> None:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in figures.items()]
        self._event(step, summary=Summary(value=values))

    def picture(self, step: int, name: str, image: Image.Image) -> None:
        image.save(file := io.BytesIO(), "JPEG", quality=88, subsampling=0)
        encoded = Summary.Image(height=image.height, width=image.width, encoded_image_string=file.getvalue())
        self._event(step, summary=Summary(value=[Summary.Value(tag=name, image=encoded)]))

    def flush(self) -> None:
        os.fsync(self._rows)
        self._events.flush()

    def close(self) -> None:
        self._rows.close()
        self._events.close()

    def _event(self, step: int, **content: object) -> None:
        self._events.add_event(Event(wall_time=time.time(), step=step, **content))
