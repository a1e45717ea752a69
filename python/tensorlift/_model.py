"""`load_into`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from ._checkpoint import Checkpoint
from ._types import Device, Path, Progress, Rename

if TYPE_CHECKING:
    import torch


class Mismatch(NamedTuple):
    missing_keys: list[str]
    """The model's tensors that the checkpoint lacks."""
    unexpected_keys: list[str]
    """The checkpoint's tensors that the model has no place for."""


def load_into(
    model: "torch.nn.Module",
    source: Path,
    *,
    device: "Device | Mapping[str, Device] | None" = None,
    strict: bool = True,
    rename: Rename = None,
    io: str | None = None,
    cache: Path | None = None,
    variant: str | None = None,
    progress: Progress = None,
) -> Mismatch:
    """Fills a PyTorch model's parameters and buffers in place, each in its own dtype.

    Names and shapes are checked before anything is written. Tied weights stay tied. The other arguments are `load`'s.

    Args:
        device: Where the model's tensors end up, or a mapping from prefixes of their names to devices. A model on the
            meta device needs it. By default each tensor stays where it is.
        strict: Whether a tensor that only the model has, or only the checkpoint, is an error.
    """
    from . import _filling, _matching  # they import torch

    with Checkpoint(source, variant=variant, cache=cache) as checkpoint:
        match = _matching.match(model, checkpoint, checkpoint.renamed(checkpoint.tensors, rename), strict)
        _filling.fill(model, checkpoint, match.weights, device, io, progress)
    return Mismatch(match.missing, match.unexpected)
