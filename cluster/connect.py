"""Starting a private Ray, or attaching to a running cluster. Ray is imported only once its switches are set."""

import logging
import os
import secrets
import shutil
import site
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path

import psutil

from contour_rl.cluster.offline import QUIET, keep_local
from contour_rl.data.errors import UserError

PACKAGES = ("cluster", "data", "evaluation", "learner", "monitor", "policy", "reward", "rollout", "scripts", "sft")
SHIPPED = "CONTOUR_RL_CODE_SHIPPED"
"""Set in a job, whose runtime environment has the code already."""
PRIVATE_SEATS = 256
"""A private Ray is told that it has this many cores, so that it seats any plan. The workers share the real ones."""
OBJECT_STORE_SHARE = 0.3
END_SECONDS = 30
TOKEN_HELP = "put the cluster's token in RAY_AUTH_TOKEN or ~/.ray/auth_token"


@contextmanager
def connect(address: str, scratch: Path) -> Iterator[dict[str, str]]:
    """Yield the variables that every worker must be given."""
    others = set(psutil.Process().children())
    environment = _start_private(scratch) if address == "local" else _attach(address, scratch)
    servers = set(psutil.Process().children()) - others
    import ray

    try:
        yield environment
    finally:
        family = [process for server in servers for process in _descendants(server)]
        ray.shutdown()
        _end(family)  # Ray does not wait for its workers, which would outlive the command and hold their GPUs.


def pack_code(folder: Path) -> str:
    """This very code as one package, for Ray to ship. The nodes need only the libraries."""
    for name in PACKAGES:
        source = import_module(f"contour_rl.{name}").__path__[0]
        shutil.copytree(source, folder / "contour_rl" / name, ignore=shutil.ignore_patterns("__pycache__"))
    (folder / "contour_rl/__init__.py").touch()  # So that no part of an installed release is mixed in.
    return str(folder / "contour_rl")


def allocated_cores() -> int:
    """Ray counts a container's quota, but neither the cores that a process is pinned to nor Slurm's."""
    slurm = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE")
    pinned = len(os.sched_getaffinity(0))
    return min(pinned, int(slurm or pinned))


def allocated_bytes() -> int | None:
    """The memory that Slurm has granted."""
    per_core = int(os.environ.get("SLURM_MEM_PER_CPU", 0)) * allocated_cores()
    return (int(os.environ.get("SLURM_MEM_PER_NODE", 0)) or per_core) * 2**20 or None


def _descendants(process: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        return process.children(recursive=True)
    return []


def _end(processes: list[psutil.Process]) -> None:
    deadline = time.monotonic() + END_SECONDS
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)


def _start_private(scratch: Path) -> dict[str, str]:
    keep_local()
    home = str(Path.home())
    # Ray asks cloud metadata servers where it is, and no switch stops it but this file in its home.
    # So Ray's own processes get a private home, and the workers get the user's back.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(HOME=str(scratch), PYTHONUSERBASE=site.getuserbase())
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    os.environ.setdefault("RAY_worker_niceness", "0")  # At Ray's 15, any other busy program starves the workers.
    os.environ.setdefault("RAY_enable_worker_prestart", "0")
    try:
        import ray
        from ray._private.utils import get_num_cpus

        memory = allocated_bytes()
        ray.init(
            address="local",
            num_cpus=PRIVATE_SEATS,
            labels={"cores": str(min(int(get_num_cpus()) or 1, allocated_cores()))},
            object_store_memory=memory and int(OBJECT_STORE_SHARE * memory),
            include_dashboard=False,
            logging_level=logging.ERROR,
        )
    finally:
        os.environ["HOME"] = home
    return {"HOME": home}


def _attach(address: str, scratch: Path) -> dict[str, str]:
    os.environ.update(QUIET)
    import ray

    try:
        if address != "auto":  # Ray itself would go on trying for many minutes.
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        code = {} if SHIPPED in os.environ else {"py_modules": [pack_code(scratch)]}
        ray.init(address, runtime_env=code, logging_level=logging.ERROR)
    except ray.exceptions.AuthenticationError:
        raise UserError(f"the Ray cluster at {address} wants a token: {TOKEN_HELP}") from None
    except (OSError, RuntimeError) as error:
        reason = str(error).strip().splitlines()[0]
        raise UserError(f"can't attach to a Ray cluster at {address}, from one of its nodes: {reason}") from None
    return QUIET | {"TORCH_CPP_LOG_LEVEL": "ERROR"}  # torch warns of every node that has no name in DNS.
