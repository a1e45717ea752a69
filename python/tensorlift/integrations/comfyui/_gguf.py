"""GGUF files as ComfyUI expects a state dict: its names, its shapes and its tokenizer."""

import re
from typing import Any

import torch

from ... import Error
from ..._internal import Checkpoint
from . import _tokenizers

_SDXL_PROJECTION = re.compile(r"(_blocks\.\d+|middle_block)\.1\.proj_(in|out)\.weight$")
_RANKS = {"pos_embed": 3, "positional_encoding": 3, "txtfusion.projector.weight": 2}  # in SD3, AuraFlow and Krea 2

_T5 = {
    "token_embd": "shared",
    "enc.output_norm": "encoder.final_layer_norm",
    "enc.blk.#.attn_norm": "encoder.block.#.layer.0.layer_norm",
    "enc.blk.#.attn_rel_b": "encoder.block.#.layer.0.SelfAttention.relative_attention_bias",
    **{f"enc.blk.#.attn_{part}": f"encoder.block.#.layer.0.SelfAttention.{part}" for part in "qkvo"},
    "enc.blk.#.ffn_norm": "encoder.block.#.layer.1.layer_norm",
    "enc.blk.#.ffn_up": "encoder.block.#.layer.1.DenseReluDense.wi",
    "enc.blk.#.ffn_down": "encoder.block.#.layer.1.DenseReluDense.wo",
}
_GATED_T5 = _T5 | {
    "enc.blk.#.ffn_gate": "encoder.block.#.layer.1.DenseReluDense.wi_0",
    "enc.blk.#.ffn_up": "encoder.block.#.layer.1.DenseReluDense.wi_1",
}
_LLAMA = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "blk.#.attn_norm": "model.layers.#.input_layernorm",
    **{f"blk.#.attn_{part}": f"model.layers.#.self_attn.{part}_proj" for part in "qkv"},
    **{f"blk.#.attn_{part}_norm": f"model.layers.#.self_attn.{part}_norm" for part in "qk"},
    "blk.#.attn_output": "model.layers.#.self_attn.o_proj",
    "blk.#.ffn_norm": "model.layers.#.post_attention_layernorm",
    **{f"blk.#.ffn_{part}": f"model.layers.#.mlp.{part}_proj" for part in ("gate", "up", "down")},
}
_GEMMA = _LLAMA | {
    "blk.#.post_attention_norm": "model.layers.#.post_attention_layernorm",
    "blk.#.ffn_norm": "model.layers.#.pre_feedforward_layernorm",
    "blk.#.post_ffw_norm": "model.layers.#.post_feedforward_layernorm",
}
_TEKKEN_TOKENS = 131072
_GEMMA3_TOKENS, _GEMMA3_ROWS = 262144, 262208

Tensors = dict[str, torch.Tensor]


def shapes(checkpoint: Checkpoint, metadata: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    """Those from which ComfyUI detects a model, where ggml's tools have changed them."""
    if checkpoint.format != "gguf":
        return {}
    stored = {name: entry.shape for name, entry in checkpoint.tensors.items()}
    ranks = {prefix + name: rank for name, rank in _RANKS.items() for prefix in ("", "model.diffusion_model.")}
    found = {name: (1, *shape) for name, shape in stored.items() if ranks.get(name) == len(shape) + 1}
    # stable-diffusion.cpp, which names no architecture, stores SDXL's projections as convolutions.
    if "general.architecture" not in metadata and any(name.endswith("label_emb.0.0.weight") for name in stored):
        found |= {name: shape[:2] for name, shape in stored.items() if _SDXL_PROJECTION.search(name)}
    return found


def restore_axes(tensors: Tensors, prefix: str, model: torch.nn.Module) -> None:
    """ggml's tools drop a tensor's leading axes of size 1, as of Z-Image's pad tokens."""
    for name, own in (*model.named_parameters(), *model.named_buffers()):
        stored = tensors.get(prefix + name)
        if stored is not None and (dropped := own.dim() - stored.dim()) and own.shape == (1,) * dropped + stored.shape:
            tensors[prefix + name] = stored.view(own.shape)


def text_encoder(path: str, tensors: Tensors, metadata: dict[str, Any]) -> Tensors:
    """Undoes what llama.cpp's converter did."""
    architecture = metadata.get("general.architecture")
    if "token_embd.weight" not in tensors:
        return tensors  # it kept the original names
    if architecture not in _RESTORERS:
        raise Error(
            f"{path!r} is a {architecture!r} model, and Tensorlift reads GGUF text encoders of the kinds "
            f"{', '.join(_RESTORERS)}. Use its safetensors file."
        )
    return _RESTORERS[architecture](tensors, metadata)


def _t5(tensors: Tensors, metadata: dict[str, Any]) -> Tensors:
    restored = renamed(tensors, _GATED_T5 if "enc.blk.0.ffn_gate.weight" in tensors else _T5)
    if "enc.blk.1.attn_rel_b.weight" in tensors:  # umT5, for which ComfyUI has no tokenizer of its own
        restored["spiece_model"] = _tokenizers.umt5(metadata)
    return restored


def _llama(tensors: Tensors, metadata: dict[str, Any]) -> Tensors:
    restored = renamed(_unpermuted(tensors, metadata), _LLAMA)
    if metadata.get("tokenizer.ggml.pre") == "tekken" or len(tensors["token_embd.weight"]) == _TEKKEN_TOKENS:
        restored["tekken_model"] = _tokenizers.tekken(metadata)
    return restored


def _qwen(tensors: Tensors, metadata: dict[str, Any]) -> Tensors:
    return renamed(tensors, _LLAMA)


def _gemma(tensors: Tensors, metadata: dict[str, Any]) -> Tensors:
    """llama.cpp adds 1 to each norm, and may drop the embedding's padding."""
    restored = {
        name: tensor.float() - 1 if name.endswith("norm.weight") else tensor for name, tensor in tensors.items()
    }
    table = tensors["token_embd.weight"]
    if _GEMMA3_TOKENS <= len(table) < _GEMMA3_ROWS:
        padding = torch.zeros(_GEMMA3_ROWS - len(table), table.shape[1], dtype=table.dtype)
        restored["token_embd.weight"] = torch.cat([table, padding])
    return renamed(restored, _GEMMA) | {"spiece_model": _tokenizers.gemma(metadata)}


_RESTORERS = {
    **dict.fromkeys(["t5", "t5encoder"], _t5),
    **dict.fromkeys(["llama", "mistral3"], _llama),
    **dict.fromkeys(["qwen2", "qwen2vl", "qwen3", "qwen3vl"], _qwen),
    **dict.fromkeys(["gemma2", "gemma3"], _gemma),
}


def renamed(tensors: Tensors, names: dict[str, str]) -> Tensors:
    """In `names`, # is a block's number. Tensors that it does not list are dropped."""
    result = {}
    for name, tensor in tensors.items():
        stem, _, kind = name.rpartition(".")
        block = re.search(r"(?<=blk\.)\d+", stem)
        number = block[0] if block else "#"
        if new := names.get(stem.replace(f"blk.{number}", "blk.#")):
            result[f"{new.replace('#', number)}.{kind}"] = tensor
    return result


def _unpermuted(tensors: Tensors, metadata: dict[str, Any]) -> Tensors:
    """llama.cpp interleaves the two halves of each head's queries and keys."""
    key = f"{metadata['general.architecture']}.attention.head_count"
    if key not in metadata:
        raise Error(f"this GGUF text encoder does not state {key}. Use a file that llama.cpp's converter wrote.")
    queries = metadata[key]
    heads = {"attn_q": queries, "attn_k": metadata.get(f"{key}_kv", queries)}
    restored = dict(tensors)
    for name, tensor in tensors.items():
        if count := heads.get(name.split(".")[-2]):
            restored[name] = tensor.reshape(count, -1, 2, *tensor.shape[1:]).transpose(1, 2).reshape(tensor.shape)
    return restored
