"""Which transformers models and which calls of `generate` can be cached."""

import inspect
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import transformers
from transformers import GenerationConfig

from ..._internal.kv import Media, digest, fingerprint_tensors

# These put an image's features in the place of its tokens, and keep no state of it outside the attention cache.
# Qwen's images come with arguments that the cache does not serve.
_MULTIMODAL = ("gemma3", "llava", "llava_next", "mistral3", "qwen3_5", "qwen3_5_moe")
# Moshi leaves its window to the cache's layers, and ProphetNet continues a cache by one token at most.
_NONSTANDARD_CACHE = ("moshi", "prophetnet")

# transformers has renamed the argument.
CACHE_ARGUMENT = (
    "cache"
    if "cache" in inspect.signature(transformers.GenerationMixin.prepare_inputs_for_generation).parameters
    else "past_key_values"
)

IMAGE_INPUTS = ("pixel_values", "image_sizes")

# Besides the generation settings, these leave the prompt's state as it is.
_HARMLESS = frozenset(
    ["generation_config", "logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "streamer", "tokenizer"]
)
_SETTINGS = vars(GenerationConfig())  # type: ignore[no-untyped-call]
_KNOWN = {"input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids", *IMAGE_INPUTS, *_HARMLESS, *_SETTINGS}

# These settings change the prompt, prefill it in their own way, or need an output for each of its tokens.
_UNSUPPORTED = (
    "dola_layers",
    "output_attentions",
    "output_hidden_states",
    "penalty_alpha",
    "prefill_chunk_size",
    "prompt_lookup_num_tokens",
    "assistant_early_exit",
    "use_mtp",
    "token_healing",
)


def check_model(model: Any) -> None:
    """Refuses a model in which a token's state is not a function of the tokens up to it."""
    if not isinstance(model, torch.nn.Module) or not hasattr(model, "generate"):
        raise TypeError(f"a {type(model).__name__} cannot generate. Give a transformers model, such as a causal LM.")
    if reason := _unsupported_reason(model):
        raise refusal(model, reason)


def refusal(model: Any, reason: str) -> ValueError:
    return ValueError(f"{type(model).__name__} cannot have a prefix cache: {reason}. Call its own generate().")


def _unsupported_reason(model: Any) -> str | None:
    config = model.config
    text = config.get_text_config(decoder=True)
    if config.is_encoder_decoder:
        return "its prompt goes through an encoder"
    if text is not config and config.model_type not in _MULTIMODAL:
        return f"the multimodal models known to be safe are {', '.join(_MULTIMODAL)}"
    if config.model_type in _NONSTANDARD_CACHE or not model._supports_default_dynamic_cache():
        return "it uses its cache in a way of its own"
    encodes = any(getattr(module, "is_decoder", None) is False for module in model.modules())  # as in BERT's family
    if encodes or getattr(text, "use_bidirectional_attention", False) or not getattr(text, "is_causal", True):
        return "its tokens attend to later ones"
    if any(f'"{kind}"' in json.dumps(getattr(text, "rope_parameters", None)) for kind in ("dynamic", "longrope")):
        return "its rotary embedding depends on the length of the whole prompt"
    for adapter in getattr(model, "peft_config", {}).values():
        if adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", None):
            return "an adapter adds tokens to the prompt, or depends on later ones"
    return None


class UnsupportedError(Exception):
    """The call must run without the cache. The message names the reason."""


class Request(NamedTuple):
    tokens: list[int]
    copies: int  # of the prompt, for beams or several answers
    media: list[Media]


def parse_request(model: Any, arguments: Mapping[str, Any]) -> Request:
    """`arguments` holds no None, and has the prompt as input_ids."""

    def setting(name: str) -> Any:
        sources = (arguments.get("generation_config"), model.generation_config)
        values = (arguments.get(name), *(getattr(source, name, None) for source in sources))
        return next((value for value in values if value is not None), None)

    if unsupported := [*sorted(arguments.keys() - _KNOWN), *filter(setting, _UNSUPPORTED)]:
        raise UnsupportedError(", ".join(unsupported))
    if setting("use_cache") is False or setting("cache_implementation") not in (None, "hybrid"):
        raise UnsupportedError("use_cache=False or a cache_implementation")
    if model.training or any(map(torch.is_autocast_enabled, ("cpu", "cuda"))):
        raise UnsupportedError("autocast, or a model in training mode")
    tokens = _tokens(model, arguments, setting("pad_token_id"), setting("eos_token_id"))
    copies = max(setting("num_beams") or 1, setting("num_return_sequences") or 1)
    return Request(tokens, copies, _media(model, arguments, tokens))


def _tokens(model: Any, arguments: Mapping[str, Any], pad: Any, ends: Any) -> list[int]:
    prompt, mask, types = (arguments.get(name) for name in ("input_ids", "attention_mask", "token_type_ids"))
    if not isinstance(prompt, torch.Tensor) or prompt.ndim != 2 or len(prompt) != 1:
        raise UnsupportedError("a batch of prompts, or none")
    tokens: list[int] = prompt[0].tolist()
    if mask is None:  # generate then takes the padding token for padding, unless it also ends a text
        padded = pad is not None and int(pad) in tokens and int(pad) not in torch.as_tensor(ends or []).view(-1)
    else:
        padded = mask.shape != prompt.shape or not mask.all()
    if padded:
        raise UnsupportedError("a padded prompt")
    # Gemma's processor sends zeros with plain text. In other models a type of 0 is not the same as none.
    if types is not None and (model.config.model_type != "gemma3" or types.any()):
        raise UnsupportedError("token_type_ids")
    if (kinds := arguments.get("mm_token_type_ids")) is not None and kinds.any():
        raise UnsupportedError("mm_token_type_ids")
    return tokens


def _media(model: Any, arguments: Mapping[str, Any], tokens: list[int]) -> list[Media]:
    """All images as one, since the model takes either all of them or none."""
    inputs = {name: arguments[name] for name in IMAGE_INPUTS if name in arguments}
    if not inputs:
        return []
    mark = getattr(model.config, "image_token_id", None)
    if mark not in tokens or not all(isinstance(each, torch.Tensor) for each in inputs.values()):
        raise UnsupportedError("images that are not tensors, or have no tokens in the prompt")
    start, end = tokens.index(mark), len(tokens) - tokens[::-1].index(mark)
    return [Media(start, end - start, digest(*inputs, *fingerprint_tensors(list(inputs.values()))))]


def forget_image_positions(model: Any) -> None:
    """Qwen notes how far the last prompt's images moved its positions, and applies that to any cache that has tokens.

    Its own `generate` starts from an empty cache, and so overwrites the note too.
    """
    for module in model.modules():
        if "rope_deltas" in vars(module):
            module.rope_deltas = None
