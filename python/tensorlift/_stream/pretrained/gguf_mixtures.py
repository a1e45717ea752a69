"""The settings of the GGUF architectures that transformers has no table for, by llama.cpp's converter and loader."""

from collections.abc import Collection
from typing import Any

MODEL_TYPES = {
    "deepseek2": "deepseek_v3",
    "glm4moe": "glm4_moe",
    "granite": "granite",
    "granitemoe": "granitemoe",
    "minimax-m2": "minimax_m2",
    "olmoe": "olmoe",
}

_GRANITE = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_SOFTMAX, _SIGMOID = 1, 2


def kind_of(architecture: str, tensors: Collection[str]) -> str:
    """GLM-4.7-Flash and Kimi K2 compute as DeepSeek-V3 does."""
    is_v2 = architecture == "deepseek2" and not any(name.endswith("exp_probs_b.bias") for name in tensors)
    return "deepseek_v2" if is_v2 else MODEL_TYPES[architecture]


def unsupported(kind: str, own: dict[str, Any]) -> str | None:
    """A key that asks for something which transformers' model cannot do."""
    is_softmax = kind in ("deepseek_v2", "granitemoe", "olmoe")
    if own.get("expert_gating_func") not in (None, 0, _SOFTMAX if is_softmax else _SIGMOID):
        return "expert_gating_func"
    keys = ["attention.temperature_scale", *["expert_weights_norm"] * (kind == "deepseek_v2")]
    return next(filter(own.get, keys), None)


def settings(kind: str, own: dict[str, Any], tensors: Collection[str]) -> dict[str, Any]:
    found = {"num_hidden_layers": own["block_count"] - own.get("nextn_predict_layers", 0)}
    found |= {name: own[key] for key, name in _GRANITE.items() if key in own}
    if kind == "granite":
        return found | {"attention_bias": "blk.0.attn_q.bias" in tensors, "mlp_bias": "blk.0.ffn_up.bias" in tensors}
    found["num_experts_per_tok"] = own["expert_used_count"]
    if kind in ("granitemoe", "minimax_m2", "olmoe"):
        return found | {"num_experts" if kind == "olmoe" else "num_local_experts": own["expert_count"]}
    groups = own.get("expert_group_count", 1)
    found |= {
        "n_routed_experts": own["expert_count"],
        "n_shared_experts": own["expert_shared_count"],
        "moe_intermediate_size": own["expert_feed_forward_length"],
        "first_k_dense_replace": own.get("leading_dense_block_count", 0),
        "n_group": groups,
        "topk_group": own.get("expert_group_used_count", groups),
        "routed_scaling_factor": own.get("expert_weights_scale", 1.0),
        "norm_topk_prob": own.get("expert_weights_norm", False),
    }
    if kind == "glm4_moe":
        return found | {
            "attention_bias": "blk.0.attn_q.bias" in tensors,
            "use_qk_norm": "blk.0.attn_q_norm.weight" in tensors,
        }
    if kind == "deepseek_v2":
        found["topk_method"] = "group_limited_greedy" if groups > 1 else "greedy"
    # Newer files state the latent vector's width as the heads', and the heads' own apart.
    keys, values = (own.get(f"attention.{x}_length_mla") or own[f"attention.{x}_length"] for x in ("key", "value"))
    return found | {
        "num_key_value_heads": own["attention.head_count"],
        "q_lora_rank": own.get("attention.q_lora_rank") or None,
        "kv_lora_rank": own["attention.kv_lora_rank"],
        "head_dim": own["rope.dimension_count"],
        "qk_rope_head_dim": own["rope.dimension_count"],
        "qk_nope_head_dim": keys - own["rope.dimension_count"],
        "v_head_dim": values,
    }
