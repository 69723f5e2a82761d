"""What any worker that holds a policy can say about itself."""

import hashlib
import resource

import torch

from contour_rl.policy.model import Policy, Weights
from contour_rl.policy.sync import flatten_weights


def fingerprint(weights: Weights) -> str:
    whole = hashlib.sha256()
    for name in sorted(weights):
        whole.update(weights[name].detach().cpu().numpy().tobytes())
    return whole.hexdigest()


class Inspectable:
    policy: Policy

    def fingerprint(self) -> str:
        """Of the weights as they travel."""
        return hashlib.sha256(flatten_weights(self.policy).buffer.data).hexdigest()

    def peak_memory(self) -> str:
        host, device = f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GiB", self.policy.device
        if device.type != "cuda":
            return host
        free, total = (size / 2**30 for size in torch.cuda.mem_get_info(device))
        own = torch.cuda.max_memory_reserved(device) / 2**30
        return f"{host}, and {own:.1f} GiB of a GPU that has {free:.1f} of {total:.1f} GiB free"
