"""Small random models, saved as their makers save the real ones. Nothing here uses our own loaders' name tables."""

import json

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, Dinov2Config, Dinov2Model

WIDTH, INNER, HEADS, BLOCKS, TEXT_WIDTH = 48, 80, 2, 2, 64
MOONVIT = {
    "model_type": "moonvit",
    "auto_map": {"AutoModel": "modeling_moonvit.MoonVitPretrainedModel"},
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_attention_heads": HEADS,
    "num_hidden_layers": BLOCKS,
    "init_pos_emb_height": 6,
    "init_pos_emb_width": 6,
    "merge_kernel_size": [2, 2],
    "patch_size": 14,
    "torch_dtype": "bfloat16",
}
TEXT = {
    "model_type": "qwen2",
    "hidden_size": TEXT_WIDTH,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "initializer_range": 0.1,
    "rope_scaling": None,
    "rope_theta": 1000000.0,
    "tie_word_embeddings": True,
    "use_cache": False,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
CHAT = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
GROUNDING = ["<IMG_CONTEXT>", "<img>", "</img>", "<box>", "</box>", "<ref>", "</ref>", *(f"<{n}>" for n in range(1001))]


def words():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    text = "system You are a helpful assistant user image Locate all the instances that match following description"
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    tokenizer.train_from_iterator(["None", text], trainer)
    return tokenizer


def language_model(**changes):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**TEXT | changes)).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if "norm" in name or "bias" in name:
            parameter += 0.2 * torch.randn_like(parameter)
    return model


def random_layers(shapes):
    """A weight and a bias for each name."""
    generator, weights = torch.Generator().manual_seed(len(shapes)), {}
    for name, shape in shapes.items():
        noise = torch.randn(shape, generator=generator)
        weights[f"{name}.weight"] = 1 + 0.2 * noise if len(shape) == 1 else 1.5 * noise / noise[0].numel() ** 0.5
        weights[f"{name}.bias"] = 0.2 * torch.randn(shape[0], generator=generator)
    return weights


def moonvit_weights():
    block = {"norm0": [WIDTH], "wqkv": [3 * WIDTH, WIDTH], "wo": [WIDTH, WIDTH], "norm1": [WIDTH]}
    block |= {"mlp.fc0": [INNER, WIDTH], "mlp.fc1": [WIDTH, INNER]}
    shapes = {f"encoder.blocks.{index}.{name}": shape for index in range(BLOCKS) for name, shape in block.items()}
    weights = random_layers(shapes | {"patch_embed.proj": [WIDTH, 3, 14, 14], "encoder.final_layernorm": [WIDTH]})
    return weights | {
        "patch_embed.pos_emb.weight": torch.randn(6, 6, WIDTH, generator=torch.Generator().manual_seed(1))
    }


def locate_anything_weights():
    size = words().get_vocab_size() + len(CHAT) + len(GROUNDING)
    language = {name: weight.clone() for name, weight in language_model(vocab_size=size).state_dict().items()}
    projector = random_layers({"0": [4 * WIDTH], "1": [TEXT_WIDTH, 4 * WIDTH], "3": [TEXT_WIDTH, TEXT_WIDTH]})
    parts = {"vision_model": moonvit_weights(), "mlp1": projector, "language_model": language}
    return {f"{part}.{name}": weight.bfloat16() for part, own in parts.items() for name, weight in own.items()}


def write_locate_anything(folder, weights=None):
    """In two shards, with no tokenizer.json, and with code that must never run."""
    folder.mkdir(parents=True)
    weights, tokenizer = weights or locate_anything_weights(), words()
    tokenizer.model.save(str(folder))
    added = dict(enumerate(CHAT + GROUNDING, start=tokenizer.get_vocab_size()))
    remote = {"auto_map": dict.fromkeys(("AutoConfig", "AutoModel", "AutoProcessor"), "remote.Code")}
    shard_of = {name: f"model-0000{1 + index % 2}-of-00002.safetensors" for index, name in enumerate(weights)}
    files = {
        "config.json": remote
        | {"model_type": "locateanything", "_attn_implementation": "magi", "vision_config": MOONVIT}
        | {"text_config": TEXT | {"vocab_size": max(added) + 1, "torch_dtype": "bfloat16"}},
        "tokenizer_config.json": remote
        | {"added_tokens_decoder": {n: {"content": token, "special": True} for n, token in added.items()}}
        | {"tokenizer_class": "Qwen2Tokenizer", "unk_token": None},
        "model.safetensors.index.json": {"weight_map": shard_of},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    for shard in set(shard_of.values()):
        save_file({name: weight for name, weight in weights.items() if shard_of[name] == shard}, folder / shard)
    (folder / "remote.py").write_text("raise SystemExit('remote code was run')")
    return folder


def write_tower(folder, kind, **changes):
    if kind == "dinov2":
        torch.manual_seed(0)
        sizes = {"hidden_size": WIDTH, "num_hidden_layers": BLOCKS, "num_attention_heads": HEADS, "image_size": 70}
        Dinov2Model(Dinov2Config(initializer_range=0.1, **sizes, **changes)).save_pretrained(folder)
    else:
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(MOONVIT))
        save_file(moonvit_weights(), folder / "model.safetensors")
    return folder


def write_language_model(folder, kind, tied=True):
    """Qwen2 has spare rows, as the real one does. Llama lacks the chat tokens."""
    tokenizer = words()
    tokenizer.add_special_tokens(CHAT if kind == "qwen2" else CHAT[:1])
    rows = tokenizer.get_vocab_size() + 40 * (kind == "qwen2")
    language_model(model_type=kind, vocab_size=rows, tie_word_embeddings=tied).save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def put_in_hub_cache(cache, name, write):
    repository, commit = cache / f"models--{name.replace('/', '--')}", "c" * 40
    write(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)


def plain_moonvit(weights, pixels):
    """MoonViT from its description, in float64. `pixels` are normalised, [3, height, width]."""
    w = {name: weight.double() for name, weight in weights.items()}

    def linear(name, x):
        return F.linear(x, w[f"{name}.weight"], w[f"{name}.bias"])

    def norm(name, x):
        return F.layer_norm(x, [WIDTH], w[f"{name}.weight"], w[f"{name}.bias"], 1e-5)

    x = F.conv2d(pixels.double(), w["patch_embed.proj.weight"], w["patch_embed.proj.bias"], stride=14)
    rows, columns = x.shape[1:]
    x = x + F.interpolate(w["patch_embed.pos_emb.weight"].permute(2, 0, 1)[None], (rows, columns), mode="bicubic")[0]
    x = x.flatten(1).T
    quarter = WIDTH // HEADS // 4
    angles = [
        [place * 10000 ** (-m / quarter) for m in range(quarter) for place in (column, row)]
        for row in range(rows)
        for column in range(columns)
    ]
    turns = torch.exp(1j * torch.tensor(angles, dtype=torch.float64))
    for block in (f"encoder.blocks.{index}" for index in range(BLOCKS)):
        q, k, v = linear(f"{block}.wqkv", norm(f"{block}.norm0", x)).view(len(x), 3, HEADS, -1).permute(1, 2, 0, 3)
        q, k = (torch.view_as_real(torch.complex(y[..., ::2], y[..., 1::2]) * turns).flatten(-2) for y in (q, k))
        mixed = (q @ k.mT / (4 * quarter) ** 0.5).softmax(dim=-1) @ v
        x = x + linear(f"{block}.wo", mixed.transpose(0, 1).flatten(1))
        inner = F.gelu(linear(f"{block}.mlp.fc0", norm(f"{block}.norm1", x)), approximate="tanh")
        x = x + linear(f"{block}.mlp.fc1", inner)
    return merged(norm("encoder.final_layernorm", x).view(rows, columns, WIDTH))


def merged(grid):
    corners = [grid[row::2, column::2] for row in (0, 1) for column in (0, 1)]
    return torch.cat(corners, dim=-1).flatten(0, 1)
