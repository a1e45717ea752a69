"""An open checkpoint."""

import os
from collections.abc import Container, Iterable, Mapping
from typing import Any

from .. import _native
from .engine import engine
from .types import Path, Rename
from .warnings import warn


class Checkpoint:
    """The headers of a checkpoint whose files stay open until `close`. Any thread may use it."""

    def __init__(
        self,
        source: Path,
        *,
        variant: str | None = None,
        cache: Path | None = None,
        single_file: bool = False,
        in_memory: bool = False,
        raw: bool = False,
    ) -> None:
        """With `in_memory`, `source` is the bytes of one file. With `raw`, any file is one U8 tensor, "data"."""
        self.engine = engine()
        folder = None if cache is None else os.fsencode(cache)
        self._handle: _native.Checkpoint | None = _native.Checkpoint(
            self.engine, os.fsencode(source), in_memory, variant, folder, single_file, raw
        )
        facts = self._handle.describe()
        self.format, self.wrapper, self.tensors, self.bytes, self.files, self.remote, self.compressed, warnings = facts
        try:
            for message in warnings:
                warn(message)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> "Checkpoint":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Loads that are under way on other threads finish."""
        self._handle = None

    @property
    def handle(self) -> _native.Checkpoint:
        handle = self._handle
        if handle is None:
            raise ValueError("the checkpoint is closed. Open it again.")
        return handle

    def metadata(self) -> dict[str, Any] | None:
        """None if the file has no metadata section."""
        pairs = self.handle.metadata()
        return None if pairs is None else dict(pairs)

    def identities(self) -> list[str | None]:
        """For each file, a string that identifies this version of it across hosts, or None if there is none."""
        return self.handle.identities()

    def select(self, patterns: str | Iterable[str]) -> list[str]:
        """The names that equal or match a pattern."""
        selected = self.handle.select([patterns] if isinstance(patterns, str) else list(patterns))
        return [name for name, chosen in zip(self.tensors, selected, strict=True) if chosen]

    def match_prefixes(self, prefixes: Iterable[str]) -> dict[str, str]:
        """For each name that matches a prefix, the longest such prefix."""
        listed = list(prefixes)
        choices = zip(self.tensors, self.handle.place(listed), strict=True)
        return {name: listed[choice] for name, choice in choices if choice < len(listed)}

    def renamed(self, names: Iterable[str], rename: Rename) -> dict[str, str]:
        """The stored name behind each new name."""
        if rename is None:
            return {name: name for name in names}
        if isinstance(rename, Mapping):
            rename = {
                name: _replace_prefix(name, old, rename[old]) for name, old in self.match_prefixes(rename).items()
            }
        stored: dict[str, str] = {}
        for name in names:
            new = rename.get(name, name) if isinstance(rename, Mapping) else rename(name)
            if new is not None and stored.setdefault(new, name) != name:
                raise ValueError(f"rename gives both {stored[new]!r} and {name!r} the name {new!r}. Keep them apart.")
        return stored

    def of_model(self, rename: Rename, own: Container[str] = ()) -> dict[str, str]:
        """Like `renamed`, for the model alone: without a wrapper such as "state_dict.", and what lies outside it.

        `rename` can pick another dict, by taking its key away. The wrapper stays if the model's `own` names have it.
        """
        stored, wrapper = self.renamed(self.tensors, rename), self.wrapper
        if wrapper is None:
            return stored
        moved = {new: old for new, old in stored.items() if new.partition(".")[0] != old.partition(".")[0]}
        if any(not old.startswith(wrapper) for old in moved.values()):
            return moved
        inner = {old: new.removeprefix(wrapper) for new, old in stored.items() if old.startswith(wrapper)}
        if not inner or sum(name in own for name in stored) > sum(name in own for name in inner.values()):
            return stored
        return self.renamed(inner, inner.get)


def _replace_prefix(name: str, old: str, new: str) -> str:
    head, tail = new.removesuffix("."), name.removeprefix(old).removeprefix(".")
    return f"{head}.{tail}" if head and tail else head or tail
