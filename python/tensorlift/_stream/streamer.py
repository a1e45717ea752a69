"""`stream` and `Streamer`."""

import os
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from .. import _native
from .._core.checkpoint import Checkpoint
from .._core.types import Device, Path, Rename, StreamStats
from .._native import Error

if TYPE_CHECKING:
    import torch

    from .model import StreamedModel
    from .transforms import WeightTransform

Model = TypeVar("Model", bound="torch.nn.Module")
Size = int | str

_ZERO_BUDGET = 1  # 0 means the default to the native streamer
_UNLIMITED = 2**64 - 1

# No WeakKeyDictionary: Ctrl-C can interrupt its removal of an entry, which would leak the streamer's memory.
_streamed: "dict[weakref.ref[torch.nn.Module], tuple[Streamer, StreamedModel]]" = {}


def _bytes(name: str, size: Size) -> int:
    if isinstance(size, str):
        return _native.parse_size(size)
    if isinstance(size, bool) or not isinstance(size, int | float) or not 0 <= size < _UNLIMITED:
        raise ValueError(f"{name}={size!r} is no size. Give bytes, or text such as '3GiB'.")
    return int(size)


def _budget(name: str, size: Size | None) -> int:
    return 0 if size is None else _bytes(name, size) or _ZERO_BUDGET


class Streamer:
    """A budget of device memory and RAM that streamed models share. An idle model gives up its part.

    Printing it shows the plan, and where the time went.

    Args:
        device: Where the models run, in any form that `load` takes.
        vram: The most that weights may take on the device, such as "3GiB". By default it follows the free memory.
        ram: The most pinned RAM for the other weights. On the CPU it is the one budget. By default, half of what is
            available.
        io: "auto", "buffered", "direct", "gds" or "cufile".
    """

    def __init__(
        self, device: Device = "auto", *, vram: Size | None = None, ram: Size | None = None, io: str | None = None
    ) -> None:
        from .._core import torch_framework as _torch
        from .runtime import Runtime

        self._runtime = Runtime(_torch.resolve(device), _budget("vram", vram), _budget("ram", ram), io)

    @property
    def device(self) -> "torch.device":
        return self._runtime.device

    @staticmethod
    def of(model: Any) -> "Streamer":
        """The streamer of a model, of one that wraps it, or of a pipeline."""
        parts = [model] if hasattr(model, "modules") else getattr(model, "components", {}).values()
        for module in (module for part in parts if hasattr(part, "modules") for module in part.modules()):
            if member := _streamed.get(weakref.ref(module)):
                return member[0]
        raise ValueError(f"this {type(model).__name__} is not streamed. Pass it to tensorlift.stream first.")

    def add(
        self,
        model: Model,
        source: Path,
        *,
        strict: bool = True,
        rename: Rename = None,
        cache: Path | None = None,
        variant: str | None = None,
    ) -> Model:
        """Streams a model, as `stream` does."""
        from .._io import hooks, matching
        from . import post_hooks
        from .model import refuse_streamed
        from .transforms.stored import match_transforms

        refuse_streamed(model)
        is_hooked = any(map(hooks.post_hooks, model.modules()))  # a post-hook may excuse a name
        with Checkpoint(source, variant=variant, cache=cache) as checkpoint:
            transforms, missing, unexpected = match_transforms(model, checkpoint, rename, strict and not is_hooked)
            self._add(model, checkpoint, transforms, type(model).__name__)
        if is_hooked:
            try:
                post_hooks.run(model, missing, unexpected)
                matching.Strictness(strict, strict).check(missing, unexpected)
            except BaseException:
                self.remove(model)
                raise
        return model

    def _add(self, model: Model, checkpoint: Checkpoint, transforms: "list[WeightTransform]", name: str) -> Model:
        from .model import StreamedModel

        streamed = StreamedModel(self._runtime, model, checkpoint, transforms, name)
        _streamed[weakref.ref(model, _streamed.pop)] = self, streamed
        return model

    def _streamed_model(self, model: "torch.nn.Module") -> "StreamedModel":
        member = _streamed.get(weakref.ref(model))
        if not member or member[0] is not self:
            raise ValueError(f"this {type(model).__name__} was not added to this streamer.")
        return member[1]

    def remove(self, model: "torch.nn.Module") -> None:
        """Frees a model's memory, as dropping the model does, and puts its weights back on the meta device."""

        def detach() -> None:
            self._streamed_model(model).detach(model)
            del _streamed[weakref.ref(model)]

        self._runtime.locked(detach)
        self._runtime.allocator.flush()

    def prefetch(self, model: "torch.nn.Module") -> None:
        """Starts to fetch a model's first blocks, and returns at once."""

        def start() -> None:
            for block in self._streamed_model(model).blocks[:1]:
                self._runtime.native.prefetch(block.lease.number)

        self._runtime.locked(start)

    def resize(self, vram: Size | None = None, ram: Size | None = None) -> None:
        """Sets both budgets, as the constructor does, and frees at once what exceeds them."""
        asked = _budget("vram", vram), _budget("ram", ram)
        self._runtime.locked(lambda: self._runtime.budget.resize(self._runtime.native, asked))

    def trim(self, vram: Size | None = 0, ram: Size | None = None) -> None:
        """Frees memory until no more than this is left; None keeps all. The next step fills the budgets again."""
        keep = (_UNLIMITED if size is None else _bytes(name, size) for name, size in (("vram", vram), ("ram", ram)))

        def release() -> None:
            if vram is not None or self.device.type == "cpu":
                self._runtime.converted.clear()
            self._runtime.native.trim(*keep)
            self._runtime.allocator.flush()

        self._runtime.locked(release)

    def stats(self) -> StreamStats:
        """The budgets, where each block is, the bytes moved and the time spent waiting."""

        def describe() -> StreamStats:
            report = self._runtime.native.describe()
            report["used"]["vram"] += (kept := self._runtime.converted.bytes)
            if kept := kept + sum(each.bytes.nbytes for each in self._runtime.allocator.slots.values() if each.views):
                report["text"] += f"{_native.format_size(kept)} of weights are kept in their converted form\n"
            return report

        return self._runtime.locked(describe)

    def close(self) -> None:
        """Removes every model, and frees all memory."""
        for model in [model() for model, (streamer, _) in _streamed.copy().items() if streamer is self]:
            if model is not None:
                self.remove(model)
        self._runtime.close()

    def __str__(self) -> str:
        try:
            return self.stats()["text"].rstrip()
        except Error:
            return "This streamer is closed."

    def __enter__(self) -> "Streamer":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def stream(
    model: "torch.nn.Module | Path | Any",
    source: Path | Mapping[str, Path | None] | None = None,
    *,
    device: "Device | None" = None,
    vram: Size | None = None,
    ram: Size | None = None,
    streamer: Streamer | None = None,
    strict: bool = True,
    rename: Rename = None,
    io: str | None = None,
    cache: Path | None = None,
    variant: str | None = None,
    **pretrained: Any,
) -> Any:
    """Makes a model run in less memory than its weights take: they arrive from `source` just ahead of their use.

    Names and shapes are checked before the model is changed. `device`, `vram`, `ram` and `io` are `Streamer`'s, and the
    others `load_into`'s.

    Args:
        model: A PyTorch module, best on the meta device. Or the name or folder of a transformers or diffusers model or
            pipeline, whose `from_pretrained` arguments, such as `dtype`, may then be given too. Or a single file, with
            `model_class` and `from_single_file`'s arguments. Or a loaded pipeline, whose edited weights stay in memory.
        streamer: One whose device and budget the model should share with others.

    Returns:
        The model. `Streamer.of(model)` gives its streamer.
    """
    if streamer is None:
        streamer = Streamer("auto" if device is None else device, vram=vram, ram=ram, io=io)
    elif any(each is not None for each in (device, vram, ram, io)):
        raise ValueError("device, vram, ram and io belong to the streamer. Give them to tensorlift.Streamer.")
    if isinstance(model, str | bytes | os.PathLike):
        from .pretrained.loader import stream_pretrained

        return stream_pretrained(
            model, streamer, pretrained, source=source, strict=strict, rename=rename, cache=cache, variant=variant
        )
    if not hasattr(model, "modules") and hasattr(model, "components"):
        from .pretrained.loader import stream_pipeline

        return stream_pipeline(
            model, streamer, pretrained, source=source, strict=strict, rename=rename, cache=cache, variant=variant
        )
    if source is None or isinstance(source, Mapping):
        raise TypeError("a module needs a source: the checkpoint that holds its weights.")
    for name in pretrained:
        raise TypeError(f"{name}= goes with a model's name or folder. Build a module as you want it to run.")
    return streamer.add(model, source, strict=strict, rename=rename, cache=cache, variant=variant)
