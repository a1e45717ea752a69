"""A transformers configuration from a GGUF file's metadata.

transformers' tables name the sizes. They pass over RoPE scaling and some widths, whose defaults would give another
model, so those are added here.
"""

import ctypes
import importlib
import math
from typing import Any

import torch

from ..._core.checkpoint import Checkpoint
from ..._core.read import Request, read
from ..._native import Error
from . import gguf_mixtures

MODEL_TYPES = {
    **{name: name for name in ("llama", "qwen2", "qwen3", "phi3", "gemma2", "gemma3", "starcoder2", "t5")},
    "qwen2moe": "qwen2_moe",
    "qwen3moe": "qwen3_moe",
    "gpt-oss": "gpt_oss",
    "t5encoder": "t5",
    **gguf_mixtures.MODEL_TYPES,
}
"""By llama.cpp's name. For the other architectures in those tables, transformers converts weights with NumPy."""

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")

_SETTINGS = {
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "decoder_block_count": "num_decoder_layers",
}
_ROPE_SCALING = {
    "type": "rope_type",
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
}
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}
_WAY_OUT = "Name the model that it was made from, and give the file as source=."


def converters() -> dict[str, Any]:
    """transformers' newer GGUF support: for each architecture, a function from a configuration to its conversions."""
    try:
        return dict(importlib.import_module("transformers.integrations.gguf.gguf_conversion_mapping").GGUF_ARCHS)
    except ImportError:
        return {}


def architecture_of(checkpoint: Checkpoint) -> str:
    architecture, known = (checkpoint.metadata() or {}).get("general.architecture"), [*MODEL_TYPES, *converters()]
    if not isinstance(architecture, str) or architecture not in known:
        raise Error(
            f"the GGUF file is of the architecture {architecture!r:.80}. Use safetensors, or one of these: "
            f"{', '.join(known)}. For a diffusion model, give model_class= or config=, as for from_single_file."
        )
    return architecture


def read_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """As a config.json would have it."""
    architecture, metadata = architecture_of(checkpoint), checkpoint.metadata() or {}
    own = {
        key.partition(".")[2]: _as_written(value)
        for key, value in metadata.items()
        if key.startswith(f"{architecture}.")
    }
    try:
        vocabulary = checkpoint.tensors["token_embd.weight"].shape[0]
        if architecture in converters():
            library = importlib.import_module("transformers.integrations.gguf")
            config = library.get_gguf_config(metadata | {"tokenizer.ggml.tokens": vocabulary}, (*checkpoint.tensors,))
            config["rope_parameters"] |= _rope_scaling(own)
        else:
            config = _from_tables(checkpoint, architecture, own) | {"vocab_size": vocabulary}
    except KeyError as error:
        raise Error(f"the GGUF file lacks {error}, which its configuration needs. {_WAY_OUT}") from None
    token = {name: metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("bos", "padding", "eos", "eot", "eom")}
    ends = list(dict.fromkeys(token[name] for name in ("eos", "eot", "eom") if token[name] is not None))
    tokens = {"bos": token["bos"], "pad": token["padding"], "eos": ends if len(ends) > 1 else token["eos"]}
    return {"dtype": "float32", **config, **{f"{name}_token_id": value for name, value in tokens.items()}}


def _as_written(value: Any) -> Any:
    """The file has 0.22 in float32, as 0.2199999988."""
    if not isinstance(value, float):
        return value
    return next((short for digits in range(1, 8) if _as_stored(short := float(f"{value:.{digits}g}")) == value), value)


def _as_stored(value: float) -> float:
    return ctypes.c_float(value).value


def _from_tables(checkpoint: Checkpoint, architecture: str, own: dict[str, Any]) -> dict[str, Any]:
    from transformers.integrations import ggml
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    library: Any = ggml
    kind, tensors = MODEL_TYPES[architecture], checkpoint.tensors
    if is_ours := architecture in gguf_mixtures.MODEL_TYPES:
        kind = gguf_mixtures.kind_of(architecture, tensors)
        if key := gguf_mixtures.unsupported(kind, own):
            raise Error(f"the GGUF file's {key} is more than transformers' {kind} can follow. {_WAY_OUT}")
    names = library.GGUF_CONFIG_MAPPING["llama" if is_ours else kind] | _SETTINGS
    config: dict[str, Any] = dict(library.GGUF_CONFIG_DEFAULTS_MAPPING.get(kind, {}))
    config |= {names[key]: value for key, value in own.items() if names.get(key)}
    config["tie_word_embeddings"] = "output.weight" not in tensors
    if kind == "t5":
        kind = "umt5" if "enc.blk.1.attn_rel_b.weight" in tensors else kind
        head = "EncoderModel" if architecture == "t5encoder" else "ForConditionalGeneration"
        if "enc.blk.0.ffn_gate.weight" in tensors:  # version 1.1, whose outputs are not scaled as tied ones are
            config |= {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
        return config | {"model_type": kind, "architectures": [kind.upper() + head]}

    heads, width = own["attention.head_count"], own["embedding_length"]
    config["head_dim"] = own.get("attention.key_length", width // heads)
    config["num_key_value_heads"] = own.get("attention.head_count_kv", heads)
    config["sliding_window"] = own.get("attention.sliding_window") or None
    config.setdefault("rope_theta", 10000.0)  # llama.cpp's default
    if is_ours:
        config |= gguf_mixtures.settings(kind, own, tensors)
    if own.get("expert_count") and "n_routed_experts" not in config:
        kind = "mixtral" if kind == "llama" else kind
        merged = tensors.get("blk.0.ffn_down_exps.weight") or tensors["blk.0.ffn_down.0.weight"]
        config["moe_intermediate_size" if kind.startswith("qwen") else "intermediate_size"] = merged.shape[-1]
        if shared := tensors.get("blk.0.ffn_down_shexp.weight"):
            config["shared_expert_intermediate_size"] = shared.shape[-1]
    if kind == "mixtral":
        config |= {"num_local_experts": own["expert_count"], "num_experts_per_tok": own["expert_used_count"]}
    if kind == "llama":
        config |= {"attention_bias": "blk.0.attn_q.bias" in tensors, "mlp_bias": "blk.0.ffn_up.bias" in tensors}
    if kind in _GEMMA_27B_LAYERS:  # the file does not say, and llama.cpp goes by the same rule
        is_27b = own["block_count"] == _GEMMA_27B_LAYERS[kind]
        config["query_pre_attn_scalar"] = width // heads if is_27b else config["head_dim"]
    config |= _rope(checkpoint, kind, own, config)
    kind = "gemma3_text" if kind == "gemma3" else kind
    return config | {"model_type": kind, "architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind]]}


def _rope(checkpoint: Checkpoint, kind: str, own: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    names = [name for name in ROPE_TENSORS if name in checkpoint.tensors]
    stored = dict(zip(names, read(checkpoint, [Request(name, dtype="F32") for name in names]), strict=True))
    divisors, long, short = (stored.get(name) for name in ROPE_TENSORS)
    share = own.get("rope.dimension_count", config["head_dim"]) / config["head_dim"]
    is_partial = kind in ("glm4_moe", "minimax_m2")
    if kind != "phi3" and ((share != 1 and not is_partial) or long is not None):
        raise Error(f"the GGUF file has a form of RoPE that transformers' {kind} lacks. {_WAY_OUT}")
    if kind == "phi3":
        original = own.get("rope.scaling.original_context_length", own["context_length"])
        found = {"partial_rotary_factor": share, "original_max_position_embeddings": original}
        if long is not None and short is not None:
            factors = {"long_factor": long.tolist(), "short_factor": short.tolist()}
            return found | {"rope_scaling": {"rope_type": "longrope", **factors}}
        return found
    own = dict(own)
    multiplier = own.pop("rope.scaling.yarn_log_multiplier", None) if "kv_lora_rank" in config else None
    scaling = _rope_scaling(own) if divisors is None else _llama3_scaling(divisors, config["rope_theta"])
    if kind == "gpt_oss":
        scaling = scaling | {"truncate": False} if scaling else {"rope_type": "default"}
    if scaling and multiplier:
        scaling |= dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * multiplier, 6))
    return ({"rope_scaling": scaling} if scaling else {}) | ({"partial_rotary_factor": share} if is_partial else {})


def _rope_scaling(own: dict[str, Any]) -> dict[str, Any]:
    stated = {key.removeprefix("rope.scaling."): own[key] for key in own if key.startswith("rope.scaling.")}
    stated = ({"factor": own["rope.scale_linear"]} if "rope.scale_linear" in own else {}) | stated
    stated.pop("finetuned", None)
    if stated.setdefault("type", "linear") == "none" or not stated.get("factor"):
        return {}
    if stated["type"] not in ("linear", "yarn") or stated.keys() - _ROPE_SCALING.keys():
        raise Error(f"the GGUF file scales RoPE in a way that Tensorlift cannot state: {stated!r:.200}. {_WAY_OUT}")
    return {_ROPE_SCALING[key]: value for key, value in stated.items()}


def _llama3_scaling(divisors: torch.Tensor, theta: float) -> dict[str, Any]:
    """llama.cpp keeps only what each frequency is divided by. Llama 3's settings are tried against that."""
    factor, low, high, original = float(divisors.max()), 1.0, 4.0, 8192
    turns = original / (2 * math.pi) * theta ** -(torch.arange(len(divisors), device="cpu") / len(divisors))
    smooth = ((turns - low) / (high - low)).clamp(0, 1)
    if not torch.allclose(divisors, 1 / ((1 - smooth) / factor + smooth), rtol=1e-3):
        raise Error(f"the GGUF file's rope_freqs are not those of Llama 3's settings. {_WAY_OUT}")
    frequencies = {"low_freq_factor": low, "high_freq_factor": high, "original_max_position_embeddings": original}
    return {"rope_type": "llama3", "factor": factor, **frequencies}
