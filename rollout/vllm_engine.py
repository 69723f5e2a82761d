"""Sampling on vLLM. It sees a stock language model, a LoRA adapter and prompts as embeddings."""

import os
import shutil
import tempfile
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from contour_rl.data.answers import MAX_LENGTH, decisions, lark_grammar
from contour_rl.policy.checkpoint import save_adapter
from contour_rl.policy.decoder import Decoded, Generation
from contour_rl.policy.device import join_process_group
from contour_rl.policy.model import Policy
from contour_rl.policy.packing import Query, pack
from contour_rl.rollout.config import RolloutConfig
from contour_rl.rollout.export import export_language_model, export_tokenizer

MAX_TOKENS = 10_240
"""Of a prompt and its answer. The longest expression, twice over at four tokens a character, leaves 2,000."""
LORA_RANKS = (8, 16, 32, 64, 128, 256)
"""The sizes of adapter that vLLM has kernels for."""


class VllmEngine:
    def __init__(self, policy: Policy, config: RolloutConfig, scratch: Path) -> None:
        self.policy, self.config = policy, config
        self._folder = Path(tempfile.mkdtemp(prefix="vllm-", dir=scratch))
        self._adapter: Any = None
        export_language_model(policy, self._folder / "base", MAX_TOKENS)
        export_tokenizer(self._folder / "tokenizer")
        self._llm = _start(policy, config, self._folder)
        self.refresh()

    def refresh(self) -> None:
        """Each version gets a new name, id and path: vLLM would keep using an adapter that was overwritten."""
        from vllm.lora.request import LoRARequest

        old = self._adapter
        number = old.lora_int_id + 1 if old else 1
        folder = self._folder / f"adapter-{number}"
        folder.mkdir()
        save_adapter(self.policy, folder)
        self._adapter = LoRARequest(folder.name, number, str(folder))
        if old:
            self._llm.llm_engine.remove_lora(old.lora_int_id)
            self._llm.reset_prefix_cache()
            shutil.rmtree(old.lora_path)

    def sample(self, queries: Sequence[Query], seeds: Sequence[int]) -> Generation:
        from vllm.sampling_params import SamplingParams, StructuredOutputsParams

        settings = [
            SamplingParams(
                n=self.config.rollouts_per_group,
                temperature=self.config.temperature,
                seed=seed,
                max_tokens=MAX_LENGTH,
                logprobs=0,
                detokenize=False,
                structured_outputs=StructuredOutputsParams(grammar=lark_grammar(self.policy.config.forced_boxes)),
            )
            for seed in seeds
        ]
        prompts = self._prompts(queries)
        with torch.autocast(self.policy.device.type, enabled=False):  # vLLM picks its own precisions.
            results = self._llm.generate(prompts, settings, lora_request=self._adapter, use_tqdm=False)
        groups = [[_decoded(output) for output in result.outputs] for result in results]
        return Generation(groups, partial(self.policy.vlim, temperature=self.config.temperature))

    def _prompts(self, queries: Sequence[Query]) -> list[dict[str, torch.Tensor]]:
        """A prompt is all that its answer's opening `<box>` may attend to, but itself."""
        vlim = self.policy.vlim
        packed = pack(queries, vlim.prompter, vlim.device)
        embeddings = vlim.embed(packed).cpu()
        return [{"prompt_embeds": embeddings[packed.prompt(index)[:-1]]} for index in range(len(queries))]


def _decoded(output: Any) -> Decoded:
    if output.finish_reason != "stop":  # vLLM reports a failed grammar this way, and raises nothing.
        raise RuntimeError(f"vLLM ended an answer with finish_reason={output.finish_reason!r}")
    answer = tuple(output.token_ids)
    log_probs = [output.logprobs[position][answer[position]].logprob for position in decisions(answer)]
    return Decoded(answer, np.array(log_probs, dtype=np.float32))


def _start(policy: Policy, config: RolloutConfig, folder: Path) -> Any:
    on_cpu = policy.device.type == "cpu"
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    options: dict[str, Any] = {}
    if on_cpu:
        os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_CPU_OMP_THREADS_BIND="nobind")
        if os.environ.get("CUDA_VISIBLE_DEVICES") == "":  # vLLM takes this for a GPU yet to come, and calls Triton.
            os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
        # A seeded request fails on a CPU if its prefill is cut into chunks.
        options = {"enforce_eager": True, "enable_chunked_prefill": False, "max_num_batched_tokens": MAX_TOKENS}
        _load_cpu_kernels()
    join_process_group(policy.device)
    from vllm import LLM

    return LLM(
        str(folder / "base"),
        tokenizer=str(folder / "tokenizer"),
        dtype=str(policy.dtype).removeprefix("torch."),
        max_model_len=MAX_TOKENS,
        enable_prompt_embeds=True,
        enable_prefix_caching=True,
        enable_lora=True,
        max_lora_rank=next(rank for rank in LORA_RANKS if rank >= policy.config.lora_rank),
        logprobs_mode="processed_logprobs",  # The default leaves out the temperature and the grammar.
        structured_outputs_config={"backend": "xgrammar"},
        use_tqdm_on_load=False,
        generation_config="vllm",
        distributed_executor_backend="uni",
        kv_cache_memory_bytes=int(config.vllm_cache_gb * 2**30),
        gpu_memory_utilization=0.1,  # With the cache's size given, only the share that must be free at the start.
        **options,
    )


def _load_cpu_kernels() -> None:
    """vLLM's wheel is built for GPUs. `.ci/build-vllm-cpu` adds AVX2 kernels, which it overlooks on newer CPUs."""
    if (kernels := find_spec("vllm._C_AVX2")) and not find_spec("vllm._C_AVX512"):
        torch.ops.load_library(kernels.origin)
