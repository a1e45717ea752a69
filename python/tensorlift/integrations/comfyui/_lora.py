"""ComfyUI's weight patches, applied to a streamed weight."""

import functools
import math
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import comfy.sd
import torch

from ._upload import uploaded

# Below the largest FP8 value by one step, which allows for rounding up.
_FP8_PEAK = 416.0
_MAX_GAIN = 2.0**15  # in float16
_MANTISSA = 2**23 - 1  # of a float32


class LowRank(NamedTuple):
    """All of a weight's LoRAs as one product, so that applying them is one pass over the weight."""

    up: torch.Tensor
    down: torch.Tensor


Patches = list[tuple[Any, ...]]
"""ComfyUI's: strength, patch, the model's strength, offset and function."""


def fused_bytes(patches: Patches, dtype: torch.dtype) -> int | None:
    """What `fuse` allocates, or None if one of the patches is more than a plain LoRA."""
    elements = 0
    for _, patch, model_strength, offset, function in patches:
        if type(patch) is not comfy.weight_adapter.LoRAAdapter or model_strength != 1 or offset or function:
            return None
        up, down, _, *extras = patch.weights
        if any(extra is not None for extra in extras):
            return None
        elements += up.numel() + down.numel()
    return elements * dtype.itemsize


def fits(patches: Patches, shape: torch.Size) -> bool:
    """Whether plain LoRAs match the shape. ComfyUI logs and skips one that was made for another model."""
    return all(
        len(up) == shape[0] and down.shape[1:].numel() == shape[1:].numel() and up.shape[1:].numel() == len(down)
        for up, down in (patch[1].weights[:2] for patch in patches)
    )


def fuse(wanted: Collection[tuple[Patches, torch.dtype]], device: torch.device) -> Iterator[LowRank]:
    """One for each weight's patches, in the dtype that is given with them."""
    matrices = uploaded((each for patches, _ in wanted for patch in patches for each in patch[1].weights[:2]), device)
    for patches, dtype in wanted:
        ups, downs = [], []
        for strength, patch, *_ in patches:
            up, down, alpha = next(matrices).flatten(1), next(matrices).flatten(1), patch.weights[2]
            scale = strength * (1 if alpha is None else alpha / len(down))
            ups.append(up.mul_(scale) if up.dtype == dtype else (up.float() * scale).to(dtype))
            downs.append(down.to(dtype))
        yield LowRank(torch.cat(ups, 1), torch.cat(downs))


def is_merge(patches: LowRank | Patches | None) -> bool:
    """Whether one of them is another model's weight."""
    return isinstance(patches, list) and any(isinstance(patch[1], list) for patch in patches)


def apply(patches: LowRank | Patches, weight: torch.Tensor, key: str, originals: Any) -> torch.Tensor:
    """`weight` must be contiguous, and is overwritten."""
    if isinstance(patches, LowRank):
        weight.view(len(weight), -1).addmm_(patches.up, patches.down)
        return weight
    patched: torch.Tensor = comfy.lora.calculate_weight(patches, weight, key, weight.dtype, originals)
    return patched


def fp8_gain(weight: torch.Tensor, scale: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The gain for `to_fp8` and the new scale, for a patched matrix that was stored with `scale`.

    The new scale has the old one's mantissa, so the stored values stay exact and only a change is rounded.
    Keep the operations few: kernel launches limit a streamed step.
    """
    peak = torch.linalg.vector_norm(weight, math.inf, dtype=torch.float32)
    least = peak.div_(_FP8_PEAK).clamp_(min=1 / _MAX_GAIN).view(torch.int32)
    fitting = (scale.float().view(torch.int32) - least).bitwise_and_(_MANTISSA).add_(least).view(torch.float32)
    gain = fitting.reciprocal_().to(weight.dtype)
    return gain, gain.float().reciprocal()


def to_fp8(weight: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
    """The E4M3 values of a matrix, which is overwritten.

    Rounding to the nearest value would lose a change of less than half a step, which is most of a LoRA. So it rounds at
    random as ComfyUI does, but in three passes: float16 has seven more bits, and noise in those carries or does not.
    """
    bits = weight.mul_(gain).half().view(torch.int16)
    words = bits if weight.shape[1] % 4 else bits.view(torch.int64)  # twice as fast, and no sum carries into the next
    words.add_(_noise(words.shape, words.dtype, weight.device))
    return bits.bitwise_and_(-128).view(torch.float16).to(torch.float8_e4m3fn)


@functools.cache
def _noise(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Each row reads it from its own offset. It is the same in every run, and so are the pictures."""
    length = sum(shape) * dtype.itemsize // 2
    noise = torch.randint(128, (length,), generator=torch.Generator().manual_seed(0), dtype=torch.int16)
    return noise.to(device).view(dtype).as_strided(shape, (1, 1))
