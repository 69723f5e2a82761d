"""Grounding alone, beside TRL's GRPOTrainer on the same language model, LoRA, KL, group size and token counts.

    uv run --with trl==1.21.0 python benchmarks/against_trl.py

TRL gets plain tokens in the place of the photo, and a reward that costs nothing. contour-rl still decodes the photos,
runs the tower, and evolves and scores the contours. Both run in the precision that contour-rl chooses.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from statistics import fmean
from typing import Any

import numpy as np
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from contour_rl.data import workload
from contour_rl.data.answers import BOX_LENGTH
from contour_rl.policy.checkpoint import load_for_inference
from contour_rl.policy.model import LORA_TARGETS, Policy
from contour_rl.policy.packing import Query, pack

ANSWER_TOKENS, GROUP = 2 * BOX_LENGTH + 1, 8


def prompt_tokens(policy: Policy) -> int:
    """The mean over the benchmark's photos."""
    vlim, samples = policy.vlim, [own[0] for own in workload.photos(len(workload.SIZES), 1)]
    queries = map(Query, vlim.look([sample.photo for sample in samples]), (sample.expression for sample in samples))
    return round(fmean(len(pack([query], vlim.prompter, vlim.device).ids) - 1 for query in queries))


def trl_ms_per_group(size: str, groups: int, steps: int, micro_batch: int) -> float:
    ours = load_for_inference(f"random-{size}-2")
    length, config, dtype, on_cpu = prompt_tokens(ours), ours.config, ours.dtype, ours.device.type == "cpu"
    attention = "eager" if on_cpu else "sdpa"  # On a CPU in bf16, sdpa is the slower.
    del ours
    words, rng, ends = [f"w{number}" for number in range(config.text["vocab_size"])], np.random.default_rng(0), []
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, words[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        settings = GRPOConfig(
            folder,
            max_steps=steps,
            num_generations=GROUP,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=groups * GROUP // micro_batch,
            max_completion_length=ANSWER_TOKENS,
            generation_kwargs={"min_new_tokens": ANSWER_TOKENS},
            temperature=0.7,
            beta=0.02,
            gradient_checkpointing=False,
            bf16=dtype.itemsize == 2,
            use_cpu=on_cpu,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        GRPOTrainer(
            AutoModelForCausalLM.from_config(
                AutoConfig.for_model(**config.text), dtype=dtype, attn_implementation=attention
            ),
            reward_funcs=lambda completions, **_: rng.random(len(completions)).tolist(),
            args=settings,
            train_dataset=Dataset.from_list(
                [{"prompt": " ".join(rng.choice(words[3:], length))} for _ in range(groups * steps)]
            ),
            processing_class=PreTrainedTokenizerFast(
                tokenizer_object=tokenizer, pad_token=words[1], eos_token=words[2]
            ),
            peft_config=LoraConfig(r=config.lora_rank, lora_alpha=config.lora_alpha, target_modules=LORA_TARGETS),
            callbacks=[Clock()],
        ).train()
    print(f"== prompts of {length} tokens, answers of {ANSWER_TOKENS}, {dtype}")
    return 1000 * fmean(later - earlier for earlier, later in pairwise(ends)) / groups


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=["small", "paper"], default="small")
    parser.add_argument("--groups", type=int, default=16)
    parser.add_argument("--steps", type=int, default=5, help="those that are timed, after a warm-up")
    parser.add_argument("--micro-batch", type=int, default=8, help="TRL's, in rollouts")
    options = parser.parse_args()
    command = [sys.executable, "-m", "contour_rl.scripts.cli", "bench", "--size", options.size, "--json"]
    steps = math.ceil(1.5 * options.steps)  # bench leaves out the first third.
    command += [f"groups_per_step={options.groups}", f"steps={steps}", "learner.head_rate=0"]
    found = json.loads(subprocess.check_output(command))
    ours = found["ms_per_group"]
    theirs = trl_ms_per_group(options.size, options.groups, options.steps + 1, options.micro_batch)
    print(f"== timed steps: contour-rl {found['timed_steps']}, TRL {options.steps}")
    print(f"== ms a group: contour-rl {ours:.0f}, TRL {theirs:.0f}, which is {theirs / ours:.1f} times as long")


if __name__ == "__main__":
    main()
