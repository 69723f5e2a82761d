"""The whole policy: the VLIM, its LoRA adapter and one of the two heads."""

import gc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from peft import LoraConfig, inject_adapter_in_model
from tokenizers import Tokenizer
from torch import Tensor, nn

from contour_rl.policy.config import Head, ModelConfig
from contour_rl.policy.contour import ContourHead
from contour_rl.policy.execution import Execution, attention_kernels
from contour_rl.policy.ssvg import SsvgHead
from contour_rl.policy.vlim import Vlim

LORA_TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
Weights = Mapping[str, Tensor]


class Policy(nn.Module):
    contour: ContourHead
    ssvg: SsvgHead
    """Only the head that the config names is there."""

    def __init__(
        self, config: ModelConfig, tokenizer: Tokenizer, dtype: torch.dtype, *, random_base: bool = False
    ) -> None:
        """The base weights are made in `dtype`, and the attribute sets autocast. All other weights are fp32."""
        super().__init__()
        self.config = config
        self.dtype = dtype
        self.execution = Execution()
        self.vlim = Vlim(config, tokenizer, dtype, random_base, self.execution)
        self._add_head()
        self.adapter: LoraConfig | None = None
        self.eval()

    @property
    def device(self) -> torch.device:
        return self.vlim.device

    @property
    def head(self) -> ContourHead | SsvgHead:
        return getattr(self, self.config.head)

    def replace_head(self, head: Head) -> None:
        """With an untrained one."""
        delattr(self, self.config.head)
        self.config = self.config.model_copy(update={"head": head, "head_steps": 0})
        self._add_head()

    @contextmanager
    def autocast(self) -> Iterator[None]:
        """Every forward pass runs in this."""
        with (
            torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16),
            attention_kernels(),
        ):
            yield

    def add_adapter(self, seed: int = 0) -> None:
        """Give the language model a LoRA adapter that changes nothing yet, unless it has one."""
        if self.adapter is not None:
            return
        self.adapter = LoraConfig(
            r=self.config.lora_rank, lora_alpha=self.config.lora_alpha, target_modules=LORA_TARGETS
        )
        with torch.random.fork_rng(devices=[]):  # peft draws on the CPU, wherever the model is.
            torch.default_generator.manual_seed(seed)
            inject_adapter_in_model(self.adapter, self.vlim.language)
        for name, parameter in self.named_parameters():
            if is_lora(name):
                parameter.data = parameter.data.float()

    def tuned(self) -> dict[str, nn.Parameter]:
        """LoRA, the projector and the head: all that stage III trains, and all that travels."""
        return {name: parameter for name, parameter in self.named_parameters() if not is_base(name)}

    def branches(self, *, whole: bool = False) -> dict[str, list[nn.Parameter]]:
        """What trains, in the two groups that have their own rate and clipping. `whole` adds the base weights."""
        vlim = [p for name, p in self.vlim.named_parameters(prefix="vlim") if whole or not is_base(name)]
        return {"vlim": vlim, "head": list(self.head.parameters())}

    def free_memory(self) -> None:
        """After running out of GPU memory: give back all that can be made again."""
        if self.execution.graphs is not None:
            self.execution.graphs.release()
        gc.collect()
        torch.cuda.empty_cache()

    def _add_head(self) -> None:
        config, vlim = self.config, self.vlim
        if config.head == "ssvg":
            self.ssvg = SsvgHead(config.ssvg, vlim.width, config.head_steps)
        else:
            widths = vlim.width, vlim.patch_width
            blocks = len(vlim.routed_blocks)
            self.contour = ContourHead(config.contour, *widths, blocks, config.head_steps, self.execution)


def is_lora(name: str) -> bool:
    return ".lora_" in name


def is_base(name: str) -> bool:
    return name.startswith(("vlim.tower.", "vlim.language.")) and not is_lora(name)
