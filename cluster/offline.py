"""The settings that keep Ray, vLLM and torch from reaching out. Left alone, all three do."""

import os

QUIET = {
    # Usage reports. Ray sends one even to say that they are off.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled://",
    "VLLM_NO_USAGE_STATS": "1",
    # It would find its own address by connecting to a public DNS server, and listen there.
    "VLLM_HOST_IP": "127.0.0.1",
    # Under `uv run`, Ray would copy the working directory and install everything again for each worker.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
"""For every run."""
LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
"""For a run on one machine."""


def keep_local() -> None:
    """Call before importing Ray or vLLM, which read some of these at import. Workers inherit them."""
    os.environ.update(QUIET | LOOPBACK)
