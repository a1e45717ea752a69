"""Gives the lazy tensors of a llama.cpp file the names and the layout that transformers has for them."""

import re
from typing import Any

import torch

from ..._core.checkpoint import Checkpoint
from ..._io.conversion import State, from_transformers
from ..._native import Error
from . import gguf_config

_COUNTS = {
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "expert_used_count": "num_experts_per_tok",
}
_EXPERTS = re.compile(r".*\blayers\.(\d+)\.\w+\.experts\.(gate_up|down)_proj(_bias)?")
_ROUTERS = re.compile(r".*\blayers\.(\d+)\..*\.(?:(router\.weight)|e_score_correction_bias)")


def convert(model: Any, checkpoint: Checkpoint, state: State) -> State:
    """`model` may be on the meta device."""
    from transformers import modeling_gguf_pytorch_utils

    library: Any = modeling_gguf_pytorch_utils
    architecture, metadata = gguf_config.architecture_of(checkpoint), checkpoint.metadata() or {}
    for field, setting in _COUNTS.items():
        theirs, own = metadata.get(f"{architecture}.{field}"), getattr(model.config, setting, None)
        is_latent = architecture == "deepseek2" and field.endswith("_kv")  # whose heads the file counts as one
        if isinstance(theirs, int) and own not in (None, theirs) and not is_latent:  # which the shapes need not show
            raise Error(
                f"the GGUF file has a {field.rpartition('.')[2]} of {theirs}, and the model's {setting} is {own}. "
                "Name the model that the file was made from."
            )
    state = {name: tensor for name, tensor in state.items() if name not in gguf_config.ROPE_TENSORS}
    if steps := gguf_config.converters().get(architecture):
        return from_transformers(model, {name: tensor.float() for name, tensor in state.items()}, steps(model.config))
    state = _without_draft_layers(state, metadata, architecture)
    _join_latent_heads(state)
    merged = _take_experts(model, state, interleaved=architecture == "gpt-oss")
    # The processors of mixtures of experts only merge them and restore an axis, with NumPy.
    kind = library.TENSOR_PROCESSORS.get(architecture) if not architecture.endswith("moe") else None
    kind = library.TENSOR_PROCESSORS["llama"] if architecture.startswith("granite") else kind
    kind = None if architecture == "minimax-m2" else kind
    processor = (kind or library.TensorProcessor)(model.config.to_dict())
    names = _names(model, architecture.removesuffix("encoder"))
    return merged | {names.get(name, name): processor.process(tensor, name).weights for name, tensor in state.items()}


def _without_draft_layers(state: State, metadata: dict[str, Any], architecture: str) -> State:
    """The last layers may predict further tokens, which transformers' model does without."""
    count, drafts = (metadata.get(f"{architecture}.{key}", 0) for key in ("block_count", "nextn_predict_layers"))
    dropped = {f"blk.{count - 1 - each}" for each in range(min(drafts, len(state)))}
    return {name: tensor for name, tensor in state.items() if ".".join(name.split(".")[:2]) not in dropped}


def _join_latent_heads(state: State) -> None:
    """llama.cpp splits DeepSeek's kv_b_proj by head, and transposes the keys' part."""
    for name in [name for name in state if name.endswith("attn_k_b.weight") and name.replace("k_b", "v_b") in state]:
        keys, values = state.pop(name).float(), state.pop(name.replace("k_b", "v_b")).float()
        state.setdefault(name.replace("k_b", "kv_b"), torch.cat([keys.transpose(1, 2), values], 1).flatten(0, 1))


def _names(model: Any, architecture: str) -> dict[str, str]:
    """The model's name for each of llama.cpp's. transformers' own function builds the table anew for each module."""
    import gguf

    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    layers = max(model.config.num_hidden_layers, getattr(model.config, "num_decoder_layers", 0))
    table = gguf.get_tensor_name_map(number, layers)
    found: dict[str, str] = {}
    paths = {name: name.split(".") for name in model.state_dict()}
    for depth in range(max(map(len, paths.values()))):  # it lists some names as an inner module has them
        for name, path in paths.items():
            stem, kind = (path[:-1], path[-1]) if path[-1] in ("weight", "bias") else (path, "weight")
            theirs = table.get_name(".".join(stem[depth:]))
            if theirs := theirs or (None if depth else table.get_name(".".join(["model", *stem]))):
                found.setdefault(f"{theirs}.{kind}", name)
    for name in paths:
        if match := _ROUTERS.fullmatch(name):
            found.setdefault(f"blk.{match[1]}.{'ffn_gate_inp.weight' if match[2] else 'exp_probs_b.bias'}", name)
    return found


def _take_experts(model: Any, state: State, interleaved: bool) -> State:
    """Removes the experts from `state`, and merges them. gpt-oss alternates gate and up, and has its inputs first."""
    merged = {}
    for name, own in model.state_dict().items():
        if not (match := _EXPERTS.fullmatch(name)):
            continue
        layer, projections, is_bias = match.groups()
        kind = "bias" if is_bias else "weight"
        is_fused = f"blk.{layer}.ffn_{projections}_exps.{kind}" in state and not interleaved
        stems = [f"blk.{layer}.ffn_{each}" for each in ([projections] if is_fused else projections.split("_"))]
        parts = [_take_stack(state, stem, kind, len(own)) for stem in stems]
        if len(parts) > 1:
            parts = [torch.stack(parts, 2).flatten(1, 2) if interleaved else torch.cat(parts, 1)]
        merged[name] = parts[0].transpose(1, 2).contiguous() if interleaved and not is_bias else parts[0]
    return merged


def _take_stack(state: State, stem: str, kind: str, count: int) -> torch.Tensor:
    """Early files have a tensor for each expert."""
    name, singles = f"{stem}_exps.{kind}", [f"{stem}.{number}.{kind}" for number in range(count)]
    if name in state:
        return state.pop(name)
    if not all(each in state for each in singles):
        raise Error(f"the GGUF file lacks {name!r}. Download it again, or name the model that it was made from.")
    return torch.stack([state.pop(each) for each in singles])
