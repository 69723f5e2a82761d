"""A Ray cluster whose two nodes have their own networks, processes and mounts, joined by one link and nothing else.

Neither node sees this project's code. The second does not see the tests' data and runs either.
"""

import os
import secrets
import subprocess
import sys
import time
from pathlib import Path

import psutil

from contour_rl.cluster.connect import PACKAGES
from contour_rl.cluster.offline import LOOPBACK

HEAD, OTHER = "192.0.2.1", "192.0.2.2"
URL = f"http://{HEAD}:8265"
ROOT = Path(__file__).parent.parent
ALONE = ["unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]


class Node:
    def __init__(self, environment, hidden):
        self._environment = environment
        self._holder = subprocess.Popen([*ALONE, "sh", "-c", "while :; do sleep 1000 & wait; done"])
        while not (children := psutil.Process(self._holder.pid).children()) or children[0].name() != "sh":
            time.sleep(0.01)
        self.pid = children[0].pid
        # Held open, or the link and the other end's address would vanish with this node.
        self.namespace = Path(f"/proc/{self.pid}/ns/net").open()  # noqa: SIM115
        self.network = ["nsenter", f"--target={self.pid}", "--net"]
        self.inside = ["nsenter", f"--target={self.pid}", "--all", "--wd=/"]
        mounts = " && ".join(f"mount -t tmpfs none {folder}" for folder in [*hidden, "/mnt"])
        # With this file in its home, Ray does not look for a cloud's metadata server.
        self.run(f"{mounts} && echo {{}} > /mnt/ray_bootstrap_config.yaml && hostname localhost && ip link set lo up")

    def run(self, script):
        environment = self._environment | {"HOME": "/mnt", "RAY_TMPDIR": "/mnt", "TMPDIR": "/mnt"}
        subprocess.run([*self.inside, "sh", "-c", script], env=environment, check=True, timeout=180)

    def start_ray(self, address, *options):
        self.run(f"ip addr add {address}/30 dev lan && ip link set lan up")
        common = f"--node-ip-address={address} --num-cpus=2 --object-store-memory=500000000 --disable-usage-stats"
        self.run(f"ray start {common} {' '.join(options)} > /dev/null")

    def stop(self):
        self._holder.kill()
        self._holder.wait()


class Cluster:
    def __init__(self, files, head_has_code=False):
        self.environment = {name: value for name, value in os.environ.items() if name not in LOOPBACK}
        self.environment |= {
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "OMP_NUM_THREADS": "1",
            "RAY_worker_niceness": "0",
        }
        self.environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        code = [ROOT / package for package in PACKAGES]
        self.head, self.other = (
            Node(self.environment, [] if head_has_code else code),
            Node(self.environment, [*code, files]),
        )

    def start(self):
        link = ["ip", "link", "add", "name", "lan", "type", "veth", "peer", "name", "lan", "netns", str(self.other.pid)]
        subprocess.run([*self.head.network, *link], check=True)
        self.head.start_ray(HEAD, "--head", f"--dashboard-host={HEAD}")

    def join(self):
        self.other.start_ray(OTHER, f"--address={HEAD}:6379")

    def close(self):
        for node in (self.head, self.other):
            node.stop()
            node.namespace.close()

    @property
    def client(self):
        """Options for a command that can reach the head, and that has the code."""
        return {"prefix": self.head.network, "env": self.environment}
