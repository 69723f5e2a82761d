"""A local run stays on loopback by the product's own settings.

It runs under strace, with none of the switches set, in a network namespace of its own. The namespace has an address
besides loopback, as a real machine does, but nothing behind it.
"""

import ipaddress
import os
import re
import subprocess

import pytest
from support import COMMAND, needs_namespaces, needs_vllm

from contour_rl.cluster.offline import LOOPBACK, QUIET

pytestmark = needs_namespaces

NAMESPACE = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
SETUP = (
    "ip link set lo up && ip link add name lan0 type veth peer name lan1"
    " && ip addr add 192.0.2.1/32 dev lan0 && ip link set lan0 up"
)
CALL = re.compile(r'(\w+)\(.*sa_family=AF_INET6?,.*?(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"')


def traced(command, folder):
    """The calls that name an internet address: those on loopback, and the others."""
    environment = {name: value for name, value in os.environ.items() if name not in QUIET | LOOPBACK}
    strace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,bind,sendto", "-o", folder / "trace"]
    done = subprocess.run(
        [*NAMESPACE, "sh", "-c", f'{SETUP} && "$@"', "-", *strace, *command],
        env=environment | {"HOME": str(folder / "home")},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr
    local, beyond = [], []
    for line in (folder / "trace").read_text(errors="replace").splitlines():
        if call := CALL.search(line):
            address = ipaddress.ip_address(call[2].removeprefix("::ffff:"))
            (local if address.is_loopback and "htons(53)" not in line else beyond).append(line)
    return local, beyond


def test_the_trace_catches_a_listener_on_every_address(tmp_path):
    code = "import socket; socket.socket().bind(('', 0)); socket.socket().bind(('127.0.0.1', 0))"
    local, beyond = traced([COMMAND[0], "-c", code], tmp_path)
    assert (len(local), len(beyond)) == (1, 1)


@pytest.mark.parametrize("setting", ["learner.workers=2", pytest.param("rollout.engine=vllm", marks=needs_vllm)])
def test_a_local_run_stays_on_loopback(scenes, tmp_path, setting):
    local, beyond = traced(
        [*COMMAND, "train", "tiny", f"data={scenes}", f"out={tmp_path}/run", "steps=2", setting], tmp_path
    )
    assert local
    assert beyond == []
    assert not list((tmp_path / "home").glob("*ray*"))
