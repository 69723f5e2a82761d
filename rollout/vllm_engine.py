"""Sampling on vLLM. It sees a stock language model, a LoRA adapter and prompts as embeddings."""

import fcntl
import hashlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from contour_rl.data.answers import MAX_LENGTH, decisions, lark_grammar
from contour_rl.data.folders import write_whole
from contour_rl.policy.decoder import Decoded, Generation
from contour_rl.policy.device import join_process_group
from contour_rl.policy.model import LORA_TARGETS, Policy
from contour_rl.policy.packing import Query, pack
from contour_rl.rollout.config import RolloutConfig
from contour_rl.rollout.export import export_base, export_config, export_lora, export_tokenizer

MAX_TOKENS = 10_240
"""Of a prompt and its answer. The longest expression, twice over at four tokens a character, leaves 2,000."""
LORA_RANKS = (8, 16, 32, 64, 128, 256)
"""The sizes of adapter that vLLM has kernels for."""


class VllmEngine:
    def __init__(self, policy: Policy, config: RolloutConfig, scratch: Path) -> None:
        self.policy, self.config = policy, config
        self._adapter: Any = None
        export_tokenizer(tokenizer := Path(tempfile.mkdtemp(prefix="vllm-", dir=scratch)))
        self._llm = _start(policy, config, tokenizer)
        self.refresh()

    def refresh(self) -> None:
        """Each version gets a new name and id: vLLM would keep using an adapter that was overwritten."""
        from vllm.lora.request import LoRARequest

        number = self._adapter.lora_int_id + 1 if self._adapter else 1
        self._llm.collective_rpc(_replace_lora, args=(self.policy, number))
        # A request must have a path. vLLM reads it only for an id that it doesn't hold, and would then fail.
        self._adapter = LoRARequest(f"adapter-{number}", number, os.devnull)
        self._llm.reset_prefix_cache()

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


def _start(policy: Policy, config: RolloutConfig, tokenizer: Path) -> Any:
    on_cpu = policy.device.type == "cpu"
    # FlashInfer builds or downloads its kernels on first use. Its sampler serves only top-k and top-p.
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_USE_FLASHINFER_SAMPLER="0")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    options: dict[str, Any] = {}
    if on_cpu:
        os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_CPU_OMP_THREADS_BIND="nobind")
        if os.environ.get("CUDA_VISIBLE_DEVICES") == "":  # vLLM takes this for a GPU yet to come, and calls Triton.
            os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
        # A seeded request fails on a CPU if its prefill is cut into chunks.
        options = {"enforce_eager": True, "enable_chunked_prefill": False, "max_num_batched_tokens": MAX_TOKENS}
        _load_cpu_kernels()
    elif torch.cuda.get_device_capability(policy.device)[0] == 10:  # Only there is FlashInfer's attention the default.
        options = {"attention_backend": "FLASH_ATTN"}
    join_process_group(policy.device)
    from vllm import LLM

    with _model_folder(policy) as folder:
        return LLM(
            str(folder),
            load_format=_register_loader(export_base(policy)),
            tokenizer=str(tokenizer),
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
            enable_flashinfer_autotune=False,
            kv_cache_memory_bytes=int(config.vllm_cache_gb * 2**30),
            gpu_memory_utilization=0.1,  # With the cache's size given, only the share that must be free at the start.
            **options,
        )


@contextmanager
def _model_folder(policy: Policy) -> Iterator[Path]:
    """A folder with only config.json, the same at every start, since its path is in the key of vLLM's compile cache.

    The first worker to use it holds a lock while it compiles, as vLLM does not write that cache's index atomically.
    """
    from vllm import __version__, envs

    config = export_config(policy, MAX_TOKENS)
    device = torch.cuda.get_device_name(policy.device) if policy.device.type == "cuda" else "cpu"
    key = repr((config, policy.dtype, policy.config.lora_rank, device, __version__))
    folder = Path(envs.VLLM_CACHE_ROOT, "contour-rl", hashlib.sha256(key.encode()).hexdigest()[:16])
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if (started := folder / "started").exists():
            fcntl.flock(lock, fcntl.LOCK_UN)
        else:
            write_whole(folder / "config.json", config.encode())
        yield folder
        started.touch()
        fcntl.flock(lock, fcntl.LOCK_UN)  # Closing would not do: a forked compiler may have the file open too.


def _register_loader(weights: dict[str, torch.Tensor]) -> str:
    """The name of a `load_format` that takes these weights from memory, and lets go of each."""
    from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader

    class MemoryLoader(DefaultModelLoader):
        def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, torch.Tensor]]:
            return ((name, weights.pop(name)) for name in sorted(weights))

    register_model_loader("contour_rl")(MemoryLoader)
    return "contour_rl"


@torch.inference_mode()
def _replace_lora(worker: Any, policy: Policy, number: int) -> None:
    """Runs on vLLM's worker, which is in this process. Its CPU, V1 and V2 runners all have this manager.

    Activation copies the tensors into the buffers that CUDA graphs were captured on.
    """
    from vllm.lora.lora_model import LoRAModel
    from vllm.lora.peft_helper import PEFTHelper

    sizes = PEFTHelper(policy.config.lora_rank, policy.config.lora_alpha, LORA_TARGETS)
    lora = LoRAModel.from_lora_tensors(number, export_lora(policy), sizes, device=str(policy.device))
    manager = worker.model_runner.lora_manager._adapter_manager
    manager.remove_all_adapters()
    manager.add_adapter(lora)
    if unplaced := sorted(lora.loras.keys() - manager.modules.keys()):  # vLLM would sample without them.
        raise RuntimeError(f"vLLM has no place for {len(unplaced)} of the adapter's layers, such as {unplaced[0]}")
    manager.activate_adapter(number)


def _load_cpu_kernels() -> None:
    """vLLM's wheel is built for GPUs. `.ci/build-vllm-cpu` adds AVX2 kernels, which it overlooks on newer CPUs."""
    if (kernels := find_spec("vllm._C_AVX2")) and not find_spec("vllm._C_AVX512"):
        torch.ops.load_library(kernels.origin)
