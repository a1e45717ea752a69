"""`load`, `load_into` and `metadata`."""

import functools
from collections.abc import Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from .._core import dtypes
from .._core.checkpoint import Checkpoint
from .._core.read import Request, read_plain
from .._core.types import Device, Group, Path, Progress, Rename
from .distributed import open_source

if TYPE_CHECKING:
    import torch


# So much arrives from a local disk before a progress bar would show.
_QUICK_BYTES = 32 << 20


def load(
    source: Path,
    device: "Device | Mapping[str, Device]" = "cpu",
    *,
    dtype: object = None,
    only: str | Iterable[str] | None = None,
    rename: Rename = None,
    slices: Mapping[str, Any] | None = None,
    framework: str = "pt",
    io: str | None = None,
    cache: Path | None = None,
    variant: str | None = None,
    progress: Progress = None,
    group: Group = None,
) -> dict[str, Any]:
    """Loads a checkpoint's tensors, each into memory of its own, except that tied ones stay tied.

    `device`, `only` and `slices` go by the names in the checkpoint, and `rename` comes last.

    Args:
        source: A safetensors, GGUF or PyTorch file, a shard index, a model folder, or an http(s), s3 or hf URL.
        device: "cpu", "auto", "cuda:1", a stable ID, a PCI address, a part of a GPU's name, an index or a
            torch.device. A mapping from prefixes of names to devices places each part; the rest goes to the CPU.
        dtype: float32, float16 or bfloat16, for the tensors that are one of these. FP8 and quantised tensors, and
            their scales, stay as they are.
        only: Names or glob patterns of the tensors to load.
        rename: A mapping from prefixes or whole names to their replacements, or a function that returns a tensor's
            new name, or None to leave it out.
        slices: The part to load of some tensors, as in {"lm_head.weight": numpy.s_[:, :128]}.
        framework: "pt" for PyTorch or "np" for NumPy.
        io: "auto", "buffered", "direct", "gds" or "cufile".
        cache: A folder that keeps a local copy of a remote checkpoint.
        variant: Which of a folder's variants, such as "fp16" or "Q4_K_M".
        progress: Whether to show a bar, or a function of the bytes done and the total. By default a terminal shows a
            bar after a second.
        group: A torch.distributed process group, all of whose ranks make this call. Each reads a share of the
            checkpoint and gets the rest from the others. Their other arguments may differ.

    Returns:
        The tensors by name, in file order. One of a type that the framework lacks is a `Quantized`.
    """
    slices = slices or {}
    with open_source(source, group, io, cache, variant, progress) as (checkpoint, read, _):
        as_stored = dtype is None and only is None and rename is None and not slices and device == "cpu"
        quick = checkpoint.format == "safetensors" and not checkpoint.remote and checkpoint.bytes <= _QUICK_BYTES
        if as_stored and quick and io is None and group is None and progress in (None, False):
            plain = read_plain(checkpoint, list(checkpoint.tensors.values()), framework)
            if plain is not None:
                return plain
        converted = None if dtype is None else dtypes.conversion_target(dtype)
        tensors = checkpoint.tensors
        for name in slices.keys() - tensors.keys():
            raise ValueError(f"slices names {name!r}, which is not in the checkpoint. Use the name as it is stored.")
        devices: dict[str, Device] = {}
        if isinstance(device, Mapping):
            devices, device = (
                {name: device[prefix] for name, prefix in checkpoint.match_prefixes(device).items()},
                "cpu",
            )
        stored = checkpoint.renamed(tensors if only is None else checkpoint.select(only), rename)
        requests: dict[Hashable, Request] = {}
        keys = []
        for name in stored.values():
            entry, place = tensors[name], devices.get(name, device)
            request = Request(name, place, converted if entry.convertible else None, slices.get(name, ...))
            keys.append(name if name in slices else (entry.tied or name, place, request.dtype))
            requests.setdefault(keys[-1], request)
        results = dict(zip(requests, read(list(requests.values()), framework), strict=True))
        return {new: results[key] for new, key in zip(stored, keys, strict=True)}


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
    group: Group = None,
) -> Mismatch:
    """Fills a PyTorch model's parameters and buffers in place, each in its own dtype.

    The result is that of `load_state_dict`, whose hooks run. A transformers or diffusers model also takes the names
    and layouts that `from_pretrained` converts. Names and shapes are checked before anything is written, except those
    that a hook may change. Tied weights stay tied. A DTensor gets this rank's shard. The other arguments are `load`'s.

    Args:
        device: Where the model's tensors end up, or a mapping from prefixes of their names to devices. A model on the
            meta device needs it. By default each tensor stays where it is.
        strict: Whether a tensor that only the model has, or only the checkpoint, is an error.
    """
    from . import (
        conversion,  # they import torch
        dtensors,
        filling,
        hooked_load,
        hooks,
        matching,
    )

    with open_source(source, group, io, cache, variant, progress) as files:
        checkpoint, _, comm = files
        matching.require_module(model)
        dtensors.reshard(model)
        stored = checkpoint.of_model(rename, matching.slots_of(model) if checkpoint.wrapper else ())
        converted = conversion.for_loading(model, checkpoint, stored)
        if hooks.is_hooked(model):
            return Mismatch(*hooked_load.load(model, files, converted, strict, device, io))
        matcher = functools.partial(matching.match, model, checkpoint, converted, strict)
        match = matching.match_shared(comm, checkpoint, matcher) if comm else matcher()
        used = [weight.entry for weight in match.weights if weight.entry]
        converted.refuse_unscaled(used, match.kept_in_stored_dtype())
        filling.fill(model, match.weights, device, functools.partial(converted.read, files.read_step))
        files.serve_other_ranks()
    return Mismatch(match.missing, match.unexpected)


def metadata(source: Path, *, cache: Path | None = None, variant: str | None = None) -> dict[str, Any]:
    """A checkpoint's metadata, from its headers alone: strings, and in other formats than safetensors also numbers."""
    with Checkpoint(source, variant=variant, cache=cache) as checkpoint:
        return checkpoint.metadata() or {}
