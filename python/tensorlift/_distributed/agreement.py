"""Whether the ranks have opened the same checkpoint.

Paths, inodes and times differ from host to host for the same bytes, and two fine-tunes of a model have the same
headers. So the ranks compare their headers and a sample of the values. Comparing all values would mean reading them.
"""

import collections
import hashlib
import math
import zlib
from collections.abc import Sequence

from .. import _dtypes, _torch
from .._checkpoint import Checkpoint
from .._native import Entry, Error
from .._read import Request, Targets
from .._transfer import Transfer
from .exchange import as_bytes
from .team import Team

_SAMPLE_BYTES = 1024
_FEWEST_SAMPLES, _MOST_SAMPLES = 32, 1024
_SHARE_FOR_A_SAMPLE = 8 << 20  # each is a request to the storage, and through the local cache one of 256 KiB


def agree(team: Team, checkpoints: Sequence[Checkpoint], io: str | None) -> None:
    """Raises on every rank, or on none."""
    names, marks = [], [_digest([_headers(checkpoint) for checkpoint in checkpoints])]
    for checkpoint in checkpoints:
        sampled = _chosen(checkpoint, team.size)
        names += [entry.name for entry in sampled]
        marks += _samples(checkpoint, sampled, io)
    if len(set(team.gather(_digest(marks)))) == 1:
        return
    where = repr(checkpoints[0].files[0]) if checkpoints else "no file that Tensorlift can read"
    views = team.gather((f"{team.name} ({where})", marks))
    at = next(at for at in range(len(marks)) if any(theirs[at] != marks[at] for _, theirs in views))
    odd, usual = _odd_one_out([theirs[at] for _, theirs in views])
    cause = f"{names[at - 1]!r} has other values" if at else "the headers differ"
    raise Error(
        f"{views[odd][0]} sees a different checkpoint than {views[usual][0]}: {cause}. Give every rank the same files."
    )


def _odd_one_out(values: list[bytes]) -> tuple[int, int]:
    """The places of the first value that differs from the commonest, and of the commonest."""
    [(usual, _)] = collections.Counter(values).most_common(1)
    return next(at for at, value in enumerate(values) if value != usual), values.index(usual)


def _digest(value: object) -> bytes:
    return hashlib.sha256(ascii(value).encode()).digest()[:16]


def _headers(checkpoint: Checkpoint) -> object:
    return [tuple(entry) for entry in checkpoint.tensors.values()], sorted((checkpoint.metadata() or {}).items())


def _chosen(checkpoint: Checkpoint, ranks: int) -> list[Entry]:
    count = min(max(checkpoint.bytes // ranks // _SHARE_FOR_A_SAMPLE, _FEWEST_SAMPLES), _MOST_SAMPLES)
    entries = [entry for entry in checkpoint.tensors.values() if entry.bytes]
    # Not every nth, which could miss one kind of tensor in every layer.
    return sorted(entries, key=lambda entry: zlib.crc32(ascii(entry.name).encode()))[:count]


def _middle(entry: Entry) -> Request:
    dtype = _dtypes.describe(entry.dtype)
    if not entry.shape or entry.shape[-1] % dtype.block_elements:
        return Request(entry.name)
    blocks = (*entry.shape[:-1], entry.shape[-1] // dtype.block_elements)
    index = []
    for dimension, size in enumerate(blocks):
        count = min(max(_SAMPLE_BYTES // dtype.block_bytes // math.prod(blocks[dimension + 1 :]), 1), size)
        start, scale = (size - count) // 2, dtype.block_elements if dimension == len(blocks) - 1 else 1
        index.append(slice(start * scale, (start + count) * scale))
    return Request(entry.name, slice=tuple(index))


def _samples(checkpoint: Checkpoint, entries: list[Entry], io: str | None) -> list[bytes]:
    targets = Targets(_torch, checkpoint)
    made = [targets.make(entry, _middle(entry)) for entry in entries]
    mode = "direct" if io in ("gds", "cufile") else io  # those two reach only a GPU
    with Transfer(checkpoint.engine, checkpoint.bytes, io=mode, progress=False) as transfer:
        for sample, target in made:  # in one batch, the engine would also read what lies between near ones
            transfer.handle.load(checkpoint.handle, [target], sample)
        transfer.wait()
    return [_digest(bytes(as_bytes(sample).tolist())) for sample, _ in made]
