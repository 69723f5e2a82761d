"""The vision-language interaction module: a vision tower, a projector and a causal language model."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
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
from contour_rl.policy.blocks import Pass, rms_norm, run_block
from contour_rl.policy.config import ModelConfig
from contour_rl.policy.layers import take
from contour_rl.policy.packing import Packed, Query, pack
from contour_rl.policy.prompt import Prompter
from contour_rl.policy.seating import Seating
from contour_rl.policy.towers import build_tower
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
    """Of every decision, by query, answer and position."""

    def image_states(self, block: int, row: int) -> Tensor:
        """[image tokens, width]"""
        return self.blocks[block].narrow(0, self.packed.starts[row], len(self.packed.views[row].features))


class Vlim(nn.Module):
    answer_ids: Tensor
    allowed: Tensor

    def __init__(self, config: ModelConfig, tokenizer: Tokenizer, dtype: torch.dtype, random_base: bool) -> None:
        """The base is the tower and the language model. It is made in `dtype`, and left empty unless `random_base`."""
        super().__init__()
        self.config = config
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
        # A tower in bf16 needs no autocast, which on a GPU would make its norms and its output fp32.
        with torch.autocast(self.device.type, enabled=False) if self.tower.model.dtype.itemsize == 2 else nullcontext():
            features = self.tower([picture.to(self.device) for picture in pictures])
        lap("tower")
        return {
            key: View(key, size, self.patcher.grid(*size), tokens, canvas.to(self.device))
            for key, size, tokens, canvas in zip(sources, sizes, features, canvases, strict=True)
        }

    def forward(self, queries: Sequence[Query], temperature: float = 1.0) -> Reading:
        packed = pack(queries, self.prompter, self.device)
        final, blocks = self.transform(self.embed(packed), packed.positions, packed.seating)
        choices = [
            (places[position - 1], position, answer[position])
            for query, by_answer in zip(queries, packed.answer_places, strict=True)
            for answer, places in zip(query.answers, by_answer, strict=True)
            for position in decisions(answer).tolist()
        ]
        places, positions, symbols = torch.from_numpy(np.array(choices).T).to(self.device)
        log_probs = self.next_log_probs(take(final, places), positions, temperature).gather(1, symbols[:, None])
        return Reading(packed, final, blocks, log_probs[:, 0])

    def embed(self, packed: Packed) -> Tensor:
        """Input embeddings, [places, width], with the projected photos in place."""
        words = self.words(packed.ids)
        photos = self.projector(torch.cat([view.features for view in packed.views]).float())
        return words.index_put((packed.ids == self.prompter.image_id,), photos.to(words.dtype))

    def words(self, ids: Tensor) -> Tensor:
        return self._rows(0, ids).to(self.language.dtype)

    def transform(
        self, states: Tensor, positions: Tensor, seating: Seating, cache: dict[int, Tensor] | None = None
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """Run the language model's blocks. Gives the normed final states, and the outputs that a head reads."""
        model, kept = self.language.model, {}
        shared = Pass(model, states, positions, seating)
        for index, block in enumerate(model.layers):
            states, memory = run_block(block, states, shared, cache.get(index) if cache else None)
            if cache is not None:
                cache[index] = memory
            if index == self.grid_block or index in self.routed_blocks:
                kept[index] = states
        return rms_norm(model.norm, states), kept

    def next_log_probs(self, states: Tensor, positions: Tensor | int, temperature: float) -> Tensor:
        """The tempered distribution over the symbols that the grammar allows at each position of an answer, in fp32."""
        rows = self._rows(-1, self.answer_ids)
        with torch.autocast(self.device.type, enabled=False):
            logits = states.float() @ (rows.float().T / temperature)
        return logits.masked_fill(~self.allowed[positions], -torch.inf).log_softmax(dim=-1)

    def _rows(self, table: int, ids: Tensor) -> Tensor:
        weight = self.token_tables()[table]
        if not self.embedding_shifts:
            return F.embedding(ids, weight)
        shift = F.pad(self.embedding_shifts[table], (0, 0, 1, 0))  # The row of zeros serves every older token.
        return F.embedding(ids, weight) + F.embedding((ids - len(weight) + len(shift)).clamp(min=0), shift)
