"""The vision-language interaction module: a vision tower, a projector and a causal language model."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from tokenizers import Tokenizer
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.initialization import no_init_weights

from contour_rl.data.answers import allowed, decisions
from contour_rl.data.sample import Photo
from contour_rl.data.stopwatch import lap
from contour_rl.policy import views
from contour_rl.policy.attention import TreeAttention
from contour_rl.policy.blocks import Rotary, rms_norm, run_block
from contour_rl.policy.config import ModelConfig
from contour_rl.policy.execution import Execution
from contour_rl.policy.lora import BlockLora, flatten_lora, split_lora
from contour_rl.policy.packing import Packed, Query, pack
from contour_rl.policy.prompt import Prompter
from contour_rl.policy.seating import Seating
from contour_rl.policy.towers import build_tower
from contour_rl.policy.transfer import upload
from contour_rl.policy.views import View

ROUTED_BLOCKS = 9
DECODING_THREADS = 8


@dataclass(frozen=True)
class Reading:
    """What the language model makes of some queries and their answers."""

    packed: Packed
    final: Tensor
    """[places, width], after the last norm."""
    blocks: dict[int, Tensor]
    """Outputs of the blocks that a head reads, each [places, width]."""
    log_probs: Tensor
    """Of every decision, by query, answer and position. The decoder's are on the host."""

    def image_states(self, block: int, row: int) -> Tensor:
        """[image tokens, width]"""
        return self.blocks[block].narrow(0, self.packed.starts[row], len(self.packed.views[row].features))


@dataclass(frozen=True)
class TunedWeights:
    """What stage III trains in the VLIM, as a pass reads it. The reference policy is another of these."""

    projector: nn.Module
    lora: Tensor | None
    """As `flatten_lora` gives it."""


@dataclass(frozen=True)
class HiddenStates:
    final: Tensor
    """[tokens, width], after the last norm."""
    blocks: dict[int, Tensor]
    """Outputs of the blocks that a head reads."""
    keys_values: list[Tensor]
    """Of every block, if they were asked for."""


@dataclass(frozen=True)
class Prefix(HiddenStates):
    """A pass over prompts alone. Decoding goes on from it, and so can a later pass over the answers."""

    packed: Packed
    weights: TunedWeights

    def prompts(self) -> dict[tuple[str, str], np.ndarray]:
        """The places of each prompt, by its photo and its expression."""
        queries = enumerate(self.packed.queries)
        return {(query.view.photo_id, query.expression): self.packed.prompt(index) for index, query in queries}


class Vlim(nn.Module):
    answer_ids: Tensor
    allowed: Tensor

    def __init__(
        self, config: ModelConfig, tokenizer: Tokenizer, dtype: torch.dtype, random_base: bool, execution: Execution
    ) -> None:
        """The base is the tower and the language model. It is made in `dtype`, and left empty unless `random_base`."""
        super().__init__()
        self.config, self.execution = config, execution
        self.prompter = Prompter(tokenizer)
        text = AutoConfig.for_model(**{"vocab_size": tokenizer.get_vocab_size(), **config.text})
        with nullcontext() if random_base else no_init_weights():
            self.tower = build_tower(config.vision, dtype)
            self.language = AutoModelForCausalLM.from_config(text, dtype=dtype, attn_implementation="sdpa")
        self.language.tie_weights()
        self.embedding_shifts = nn.ParameterList()
        self.width: int = text.hidden_size
        self.patcher = views.Patcher(self.tower.patch, config.max_patches)
        self.patch_width: int = self.tower.model.config.hidden_size
        merged = self.patch_width * views.MERGE**2
        self.projector = nn.Sequential(
            nn.LayerNorm(merged), nn.Linear(merged, self.width), nn.GELU(), nn.Linear(self.width, self.width)
        )
        depth = text.num_hidden_layers
        count = min(ROUTED_BLOCKS, depth) if config.contour.routing else 1
        self.grid_block = depth // 2
        self.routed_blocks = [(index + 1) * depth // count - 1 for index in range(count)]
        self.register_buffer("answer_ids", torch.tensor(self.prompter.answer_ids), persistent=False)
        self.register_buffer("allowed", torch.tensor(allowed(config.forced_boxes)), persistent=False)

    @property
    def device(self) -> torch.device:
        return self.answer_ids.device

    def token_tables(self) -> list[nn.Parameter]:
        """The input embeddings, and the output matrix unless it is tied to them."""
        first, last = self.language.get_input_embeddings().weight, self.language.get_output_embeddings().weight
        return [first] if first is last else [first, last]

    def free_last_rows(self, count: int) -> None:
        """Let the last tokens' rows train, as fp32 shifts from where they are. The tables stay frozen."""
        self.embedding_shifts.extend(torch.zeros(count, self.width, device=self.device) for _ in self.token_tables())

    def look(self, photos: Sequence[Photo]) -> list[View]:
        """A view for each photo. One that is listed again is not computed again."""
        made = self.view({photo.id: photo.decode for photo in photos})
        return [made[photo.id] for photo in photos]

    def view(self, sources: Mapping[str, Callable[[], Image.Image]]) -> dict[str, View]:
        def prepare(source: Callable[[], Image.Image]) -> tuple[tuple[int, int], Tensor, Tensor]:
            image = source()
            return image.size, self.patcher.fit(image), views.canvas(image, self.config.contour)

        with ThreadPoolExecutor(min(DECODING_THREADS, torch.get_num_threads())) as pool:
            sizes, pictures, canvases = zip(*pool.map(prepare, sources.values()), strict=True)
        lap("photos")
        with self._precision_of(self.tower.model):
            features = self.tower([picture.to(self.device, non_blocking=True) for picture in pictures])
        lap("tower")
        return {
            key: View(key, size, self.patcher.grid(*size), tokens, canvas.to(self.device, non_blocking=True))
            for key, size, tokens, canvas in zip(sources, sizes, features, canvases, strict=True)
        }

    def tuned_weights(self) -> TunedWeights:
        """The current ones, in the precision of the surrounding autocast."""
        kind = self.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else self.language.dtype
        return TunedWeights(projector=self.projector, lora=flatten_lora(self.language.model.layers, dtype))

    def forward(
        self, queries: Sequence[Query], temperature: float = 1.0, weights: TunedWeights | None = None
    ) -> Reading:
        """One pass over the prompts and the answers, with the current `weights` by default."""
        packed = pack(queries, self.prompter, self.device)
        choices = self._choices(packed)
        hidden = self._read_tree(packed, weights or self.tuned_weights(), keep_keys=False)
        return Reading(packed, hidden.final, hidden.blocks, self._log_probs(hidden.final, *choices, temperature))

    def prefill(self, queries: Sequence[Query]) -> Prefix:
        """One pass over the prompts of queries that have no answers yet."""
        packed, weights = pack(queries, self.prompter, self.device), self.tuned_weights()
        hidden = self._read_tree(packed, weights, keep_keys=True)
        return Prefix(
            final=hidden.final, blocks=hidden.blocks, keys_values=hidden.keys_values, packed=packed, weights=weights
        )

    def read_answers(self, prefix: Prefix, queries: Sequence[Query], temperature: float) -> Reading:
        """What `forward` gives, for queries whose prompts are in the `prefix`. Only their answers are computed."""
        packed, prompts = pack(queries, self.prompter, self.device), prefix.prompts()
        choices = self._choices(packed)
        rows = np.full(len(packed.last), -1)  # Where each place is, in the prefix's states followed by the new ones.
        for index, query in enumerate(queries):
            rows[packed.prompt(index)] = prompts[query.view.photo_id, query.expression]
        new = np.flatnonzero(rows < 0)
        rows[new] = len(prefix.final) + np.arange(len(new))
        row_index, new_index = upload(self.device, rows, new)

        final, blocks = prefix.final, prefix.blocks
        if len(new):
            seating = Seating.of_tree(packed.last, packed.starts, new, rows, self.device)
            attention = TreeAttention(seating, past=prefix.keys_values)
            lora = split_lora(self.language.model.layers, prefix.weights.lora)
            hidden = self.transform(self.words(packed.ids[new_index]), packed.positions[new_index], attention, lora)
            final = torch.cat([final, hidden.final])
            blocks = {index: torch.cat([states, hidden.blocks[index]]) for index, states in blocks.items()}
        final = final.index_select(0, row_index)
        blocks = {index: states.index_select(0, row_index) for index, states in blocks.items()}
        return Reading(packed, final, blocks, self._log_probs(final, *choices, temperature))

    def embed(self, packed: Packed, projector: nn.Module | None = None) -> Tensor:
        """Input embeddings, [places, width], with the projected photos in place."""
        words = self.words(packed.ids)
        photos = (projector or self.projector)(torch.cat([view.features for view in packed.views]).float())
        spans = [
            np.arange(len(view.features)) + start for view, start in zip(packed.views, packed.starts, strict=False)
        ]
        (places,) = upload(self.device, np.concatenate(spans))
        return words.index_copy(0, places, photos.to(words.dtype))

    def words(self, ids: Tensor) -> Tensor:
        return self._rows(0, ids).to(self.language.dtype)

    def transform(
        self,
        states: Tensor,
        positions: Tensor,
        attention: TreeAttention,
        lora: Sequence[BlockLora],
        *,
        keep_keys: bool = False,
    ) -> HiddenStates:
        """Run the language model's blocks on [tokens, width]. Nothing in it reads from the device."""
        model, execution = self.language.model, self.execution
        outputs, all_keys_values = {}, []
        with self._precision_of(self.language):
            cosines, sines = model.rotary_emb(states, positions[None])
            rotary = Rotary.of(cosines[0], sines[0])
            for index, block in enumerate(model.layers):
                arguments = block, lora[index], states, rotary, attention, index, execution
                states, keys_values = execution.checkpointed(run_block, *arguments)
                if keep_keys:
                    all_keys_values.append(keys_values)
                if index == self.grid_block or index in self.routed_blocks:
                    outputs[index] = states
            return HiddenStates(final=rms_norm(model.norm, states), blocks=outputs, keys_values=all_keys_values)

    def next_log_probs(self, states: Tensor, positions: Tensor, temperature: float) -> Tensor:
        """The tempered distribution over the symbols that the grammar allows at each position of an answer, in fp32."""
        rows = self._rows(-1, self.answer_ids)
        with torch.autocast(self.device.type, enabled=False):
            logits = states.float() @ (rows.float().T / temperature)
        return logits.masked_fill(~self.allowed[positions], -torch.inf).log_softmax(dim=-1)

    def _read_tree(self, packed: Packed, weights: TunedWeights, *, keep_keys: bool) -> HiddenStates:
        places = np.arange(len(packed.last))
        attention = TreeAttention(Seating.of_tree(packed.last, packed.starts, places, places, self.device))
        lora = split_lora(self.language.model.layers, weights.lora)
        states = self.embed(packed, weights.projector)
        return self.transform(states, packed.positions, attention, lora, keep_keys=keep_keys)

    def _choices(self, packed: Packed) -> tuple[Tensor, Tensor, Tensor]:
        """For every decision: the place that predicts it, its position in its answer, and the symbol chosen."""
        choices = [
            (places[position - 1], position, answer[position])
            for query, by_answer in zip(packed.queries, packed.answer_places, strict=True)
            for answer, places in zip(query.answers, by_answer, strict=True)
            for position in decisions(answer).tolist()
        ]
        places, positions, symbols = upload(self.device, *np.array(choices).T)
        return places, positions, symbols

    def _log_probs(
        self, final: Tensor, places: Tensor, positions: Tensor, symbols: Tensor, temperature: float
    ) -> Tensor:
        log_probs = self.next_log_probs(final.index_select(0, places), positions, temperature)
        return log_probs.gather(1, symbols[:, None])[:, 0]

    def _precision_of(self, base: nn.Module) -> AbstractContextManager[object]:
        """Weights in bf16 need no autocast, which on a GPU would make every norm fp32 and cast its result back.

        Weights in fp32 keep it, without its cache of casts: a CUDA graph would go on reading those once they are freed.
        """
        kind = self.device.type
        enabled = torch.is_autocast_enabled(kind) and base.dtype == torch.float32
        return torch.autocast(kind, torch.bfloat16, enabled=enabled, cache_enabled=False)

    def _rows(self, table: int, ids: Tensor) -> Tensor:
        weight = self.token_tables()[table]
        if not self.embedding_shifts:
            return F.embedding(ids, weight)
        shift = F.pad(self.embedding_shifts[table], (0, 0, 1, 0))  # The row of zeros serves every older token.
        return F.embedding(ids, weight) + F.embedding((ids - len(weight) + len(shift)).clamp(min=0), shift)
