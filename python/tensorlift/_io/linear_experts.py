"""Merges experts that a quantiser saved as linear layers, where transformers has no conversion for that.

llm-compressor and AutoRound give every family's experts the same names, whatever its own checkpoints call them.
"""

import re
from collections.abc import Callable, Iterable, Mapping

import torch

from .._native import Error

_FIRST = re.compile(r"(.*)\.0\.down_proj\.weight")


def prefixes(names: Iterable[str]) -> list[str]:
    """The names of what may be lists of experts."""
    return [match[1] for match in map(_FIRST.fullmatch, names) if match]


def merge(
    model: torch.nn.Module,
    own: Mapping[str, torch.Tensor],
    state: dict[str, torch.Tensor],
    renamed: Callable[[str], str],
) -> dict[str, torch.Tensor]:
    """`own` is the model's tensors, and `renamed` gives the name that transformers would make of a stored one."""
    state = dict(state)
    for prefix in prefixes(state):
        match = _FIRST.fullmatch(renamed(f"{prefix}.0.down_proj.weight"))
        if match and f"{match[1]}.down_proj" in own:
            state |= {f"{prefix}.{name}": each for name, each in _take(model.get_submodule(match[1]), state, prefix)}
    return state


def _take(module: torch.nn.Module, state: dict[str, torch.Tensor], prefix: str) -> list[tuple[str, torch.Tensor]]:
    shapes = {name: each.shape for name, each in module.named_parameters(recurse=False)}
    first = "gate_up_proj" if "gate_up_proj" in shapes else "up_proj"
    is_transposed = getattr(module, "is_transposed", None)
    if is_transposed is None:  # gate and up are twice as wide as down, along one axis only
        is_transposed = first == "gate_up_proj" and shapes[first][2] == 2 * shapes["down_proj"][1]

    def take(name: str) -> torch.Tensor:
        if name not in state:
            raise Error(f"the checkpoint lacks {name!r}, a part of an expert. Download it again.")
        return state.pop(name)

    def expert(number: int, projection: str, kind: str) -> torch.Tensor:
        parts = [take(f"{prefix}.{number}.{each}_proj.{kind}") for each in projection.split("_")[:-1]]
        is_interleaved = len(parts) > 1 and not getattr(module, "is_concatenated", True)
        whole = torch.stack(parts, 1).flatten(0, 1) if is_interleaved else torch.cat(parts)
        return whole.T if is_transposed and kind == "weight" else whole

    return [
        (projection + ending, torch.stack([expert(number, projection, kind) for number in range(shapes[first][0])]))
        for projection in (first, "down_proj")
        for ending, kind in (("", "weight"), ("_bias", "bias"))
        if projection + ending in shapes
    ]
