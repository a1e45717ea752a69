"""How a streamed weight is made from stored tensors, which `Streamer` carries out at each use.

`matched` works that out for any module from the names, and `deferred` by watching a host's own loader.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from .._matching import Slot
from .._native import Entry


class Ingredient(NamedTuple):
    """A stored tensor. If PyTorch lacks its type it arrives as uint8, with the shape of `Quantized.data`."""

    entry: Entry
    dtype: str | None = None
    """F32, F16 or BF16, to convert it on the way."""


class Recipe(NamedTuple):
    slots: list[Slot]
    """The attributes that hold the weight. The first one's tensor has its shape and dtype."""
    ingredients: tuple[Ingredient, ...]
    make: Callable[..., torch.Tensor] | None = None
    """Runs on the device at each use, with a tensor for each ingredient, which it must not change. Without it, the one
    ingredient is the weight."""
