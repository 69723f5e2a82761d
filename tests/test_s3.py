"""Data sets, models and run folders on an S3-compatible server that the tests start on loopback."""

import os
import select
import socket
import socketserver
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress
from importlib.util import find_spec

import pytest
from running import Running, assert_same_run
from support import printed, run

from contour_rl.cluster import locks
from contour_rl.cluster.config import TrainRun
from contour_rl.cluster.folder import RunFolder
from contour_rl.data import s3
from contour_rl.data.errors import UserError
from contour_rl.data.folders import staged
from contour_rl.data.s3 import S3Path
from contour_rl.scripts.cli import main
from contour_rl.scripts.configs import load_config

pytestmark = pytest.mark.skipif(not find_spec("moto"), reason="needs moto, from the dev group")


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    from pyarrow import fs

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    variables = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}", "AWS_EC2_METADATA_DISABLED": "true"}
    variables |= {"AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b", "AWS_REGION": "us-east-1"}
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with pytest.MonkeyPatch.context() as patch, subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in (variables | {"XDG_CACHE_HOME": str(tmp_path_factory.mktemp("cache"))}).items():
            patch.setenv(name, value)
        try:
            while server.poll() is None:
                with socket.socket() as client:
                    if not client.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.1)
            fs.S3FileSystem(endpoint_override=variables["AWS_ENDPOINT_URL"], allow_bucket_creation=True).create_dir(
                "lab"
            )
            yield S3Path("lab")
        finally:
            server.kill()


class Relay(socketserver.BaseRequestHandler):
    """Holds each request for the server's `delay`, and hangs up until its `back_at`."""

    def handle(self):
        proxy, client = self.server, self.request
        with suppress(OSError), socket.create_connection(proxy.upstream) as upstream:
            while True:
                source = select.select([client, upstream], [], [])[0][0]
                if not (data := source.recv(1 << 16)) or time.monotonic() < proxy.back_at:
                    return
                if data.startswith((b"GET ", b"HEAD ", b"PUT ", b"POST ", b"DELETE ")):
                    time.sleep(proxy.delay)
                (upstream if source is client else client).sendall(data)


@pytest.fixture
def proxy(bucket, monkeypatch):
    """In front of the bucket's server."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as server:
        server.upstream = "127.0.0.1", int(os.environ["AWS_ENDPOINT_URL"].rpartition(":")[2])
        server.daemon_threads, server.delay, server.back_at = True, 0, 0
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{server.server_address[1]}")
        s3._connect.cache_clear()
        yield server
        s3._connect.cache_clear()
        server.shutdown()


def test_a_server_that_answers_in_eight_seconds_works(bucket, proxy):
    (bucket / "slow").write_bytes(b"there")
    proxy.delay, started = 8, time.monotonic()
    with s3.few_retries():
        assert (bucket / "slow").is_file()
    assert time.monotonic() - started > 8


def test_a_checkpoint_waits_out_an_outage_and_the_logs_do_not(bucket, proxy):
    with closing(RunFolder(load_config(TrainRun, "tiny", [f"out={bucket}/outage"]), {}, None)) as folder:
        (folder.path / "metrics.jsonl").touch()
        with folder.checkpoints.saving(1, {"best": None}) as draft:
            (draft / "state.safetensors").write_bytes(b"weights")
            proxy.back_at = time.monotonic() + 5
            with folder.weathering():
                folder.share_logs(now=True)
            assert time.monotonic() < proxy.back_at
        folder.confirm_lock()
        assert (folder.checkpoints.latest().folder / "state.safetensors").read_bytes() == b"weights"


def test_a_holder_on_a_slow_server_is_not_taken_for_dead(bucket, proxy, monkeypatch):
    monkeypatch.setattr(locks, "BEAT_SECONDS", 0.4)
    proxy.delay = 0.4
    with closing(locks.Lease(bucket / "far")):
        assert locks.is_held(bucket / "far")


def test_an_older_lease_with_no_interval_is_read(bucket):
    for age, held in ((0, True), (60, False)):
        (bucket / "old/lock").write_bytes(f"name {time.time() - age}".encode())
        assert locks.is_held(bucket / "old") == held


def test_a_run_on_s3_is_killed_and_resumed_bit_for_bit(bucket, short_run, unbroken, tmp_path, capsys):
    data, out = bucket / "my data", bucket / "runs/été"
    assert main(["data", "generate", "--out", str(data), "--train", "4", "--val", "3", "--seed", "98"]) == 0
    arguments = [*short_run, f"data={data}", f"out={out}", "cluster.address=none"]
    with Running(*arguments) as job:
        job.until((out / "lock").is_file)
        assert main(arguments) == 1
        assert "another run is writing" in capsys.readouterr().err
        job.until((out / "checkpoints/step-10/checkpoint.json").is_file)
    assert (out / "lock").is_file()
    (out / "checkpoints/step-13/state.safetensors").write_bytes(b"an upload that was cut short")
    assert f"Resuming {out} from step 10" in run(*arguments).stderr
    for name in out.files():
        (out / name).download(tmp_path / name)
    assert_same_run(tmp_path, unbroken)
    assert {path.name for path in tmp_path.iterdir()} == {path.name for path in unbroken.iterdir()} - {"lock"}
    assert sorted(os.listdir(tmp_path / "checkpoints")) == sorted(os.listdir(unbroken / "checkpoints"))  # noqa: PTH208

    found = printed(capsys, "eval", out / "final", data, "--out", bucket / "eval")
    assert found == printed(capsys, "eval", unbroken / "final", data)
    assert set((bucket / "eval").files()) == {"metrics.json", "predictions.jsonl", "worst-val.png"}


def test_a_holder_that_was_taken_for_dead_may_write_no_more(bucket, monkeypatch):
    monkeypatch.setattr(locks, "BEAT_SECONDS", 0.1)
    monkeypatch.setattr(locks.Lease, "_beat", lambda self: None)
    first, second = locks.Lease(bucket / "contested"), locks.Lease(bucket / "contested")
    with pytest.raises(UserError, match="another run"):
        first.confirm()
    first.close()
    second.confirm()
    second.close()
    assert (bucket / "contested").files() == {}


def test_a_folder_is_replaced_whole_and_its_cached_copy_follows(bucket):
    for files in ({"a": "1", "b": "2", "list": "ab"}, {"a": "33", "list": "a"}):
        with staged(bucket / "folder", "list") as draft:
            for name, text in files.items():
                (draft / name).write_text(text)
        assert {path.name: path.read_text() for path in (bucket / "folder").cached(["*"]).iterdir()} == files
