"""How many tokens fit in a micro-batch. On a GPU it is measured, with one trial pass of the model that is loaded."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch
from PIL import Image

from contour_rl.data.answers import BOX_LENGTH, MAX_BOXES, from_boxes
from contour_rl.policy.model import Policy
from contour_rl.policy.packing import Query
from contour_rl.policy.readout import read_out

CPU_TOKENS = 4096
USABLE_SHARE = 0.8
"""Of the free memory. The rest is for the KV cache, the backward pass's temporaries and fragmentation."""
TRIAL_SIDE = 1280
"""Of the trial's photo. A large one has the most pixel features for each image token."""
STEP_COPIES = 2
"""Of the trained weights, that a backward pass allocates besides its activations."""
T = TypeVar("T")


def default_budget(policy: Policy) -> int:
    """Small micro-batches leave a GPU waiting for launches, so it gets as many tokens as fit.

    Call it once the optimiser's state exists.
    """
    device = policy.device
    if device.type != "cuda":
        return CPU_TOKENS
    per_token = bytes_per_token(policy)
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    under_limit = total * torch.cuda.get_per_process_memory_fraction(device) - torch.cuda.memory_reserved(device)
    trained = sum(parameter.nbytes for parameter in policy.parameters() if parameter.requires_grad)
    room = min(free, under_limit) - STEP_COPIES * trained
    return max(1, int(USABLE_SHARE * room / per_token))


def bytes_per_token(policy: Policy) -> float:
    """The activations of the language model or of the contour head, whichever are larger. They take turns."""
    vlim, photo = policy.vlim, Image.new("RGB", (TRIAL_SIDE, TRIAL_SIDE))
    answer = from_boxes(np.tile([0.0, 0.0, 1.0, 1.0], (MAX_BOXES, 1)))
    with policy.autocast(), torch.enable_grad():
        reading, language = _peak(lambda: vlim([Query(vlim.view({"": lambda: photo})[""], "it", [answer])]))
        costs = [language / len(reading.final)]
        if policy.config.head == "contour" and policy.contour.decoder.cycle.requires_grad:
            readout = read_out(vlim, reading)
            del reading
            scene, pixels = _peak(lambda: policy.contour.observe(readout))
            _, rings = _peak(lambda: policy.contour.evolve(scene))
            costs += [pixels / len(readout.views[0].features), rings / (MAX_BOXES * BOX_LENGTH)]
    return max(costs)


def _peak(work: Callable[[], T]) -> tuple[T, int]:
    """The result, and the most bytes that were added while it was computed."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    result = work()
    return result, torch.cuda.max_memory_allocated() - before
