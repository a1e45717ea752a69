"""T5's table of embeddings, which takes 2 GB in umT5. A prompt needs a few of its rows, so only those are read."""

from typing import Any

import torch

from ._stored import Stored


def suits(key: str, module: torch.nn.Module, table: Stored) -> bool:
    """Other models also multiply by their table."""
    as_stored = not table.origin.steps and table.shape == table.origin.entry.shape
    return key.endswith(".shared.weight") and isinstance(module, torch.nn.Embedding) and as_stored


def install(module: torch.nn.Module, table: Stored) -> None:
    """For each call the module gets a table of the rows in use, unless a LoRA has given it a whole one."""
    module._parameters["weight"] = torch.nn.Parameter(table, requires_grad=False)
    aside: list[Any] = []

    def narrow(module: torch.nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        if not isinstance(module.weight, Stored):
            return arguments
        tokens, places = arguments[0].unique(return_inverse=True)
        rows = table.rows(tokens.tolist()).to(tokens.device)
        aside.append(module.weight)
        module._parameters["weight"] = torch.nn.Parameter(rows, requires_grad=False)
        return places, *arguments[1:]

    def restore(module: torch.nn.Module, arguments: object, result: object) -> None:
        if aside:
            module._parameters["weight"] = aside.pop()

    module.register_forward_pre_hook(narrow)
    module.register_forward_hook(restore, always_call=True)
