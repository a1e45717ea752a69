"""What `torch.load` reads from under the patch. After any failure, each reads from the file as PyTorch would."""

import collections
import functools
import io
import itertools
import struct
import zipfile
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ..._internal import Checkpoint, Request, warnings
from ..._internal.torch import PREFETCH_BYTES, PrefetchQueue, torch_framework
from .fallback import with_fallback

_BATCH_BYTES = 16 << 20
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # its signature, and the lengths of the name and the extra field


class _ReadAhead:
    """Byte ranges of a raw checkpoint, each of which can be taken once. They are read in the order given."""

    def __init__(self, checkpoint: Checkpoint, ranges: Iterable[range], max_bytes: float) -> None:
        self._checkpoint, self._queue = checkpoint, PrefetchQueue(max_bytes, batch_bytes=_BATCH_BYTES)
        self._waiting = collections.OrderedDict.fromkeys(ranges)
        self._started: dict[range, tuple[list[range], Callable[[], list[Any]]]] = {}
        self._arrived: dict[range, torch.Tensor] = {}
        self._warned: set[str] = set()  # each batch would repeat them

    def close(self) -> None:
        self._queue.__exit__()
        for table in (self._waiting, self._started, self._arrived):
            table.clear()

    def take(self, wanted: range) -> torch.Tensor | None:
        """None if it has been taken, or the engine has failed."""
        return with_fallback(lambda: self._take(wanted), self.close)

    def _take(self, wanted: range) -> torch.Tensor | None:
        if wanted in self._waiting:
            self._waiting.move_to_end(wanted, last=False)
        while wanted in self._waiting or (self._waiting and self._queue.has_room()):
            self._start_batch(_BATCH_BYTES if self._queue.has_room() else 1)
        if wanted in self._started:
            batch, wait = self._started[wanted]
            with warnings.logged(self._warned):
                self._arrived.update(zip(batch, wait(), strict=True))
            for each in batch:
                del self._started[each]
        return self._arrived.pop(wanted, None)

    def _start_batch(self, limit: int) -> None:
        batch, size = [], 0
        while self._waiting and size < limit:
            batch.append(self._waiting.popitem(last=False)[0])
            size += len(batch[-1])
        requests = [Request("data", slice=slice(each.start, each.stop)) for each in batch]
        wait = self._queue.add_batch(self._checkpoint, [(torch_framework, requests)], size)
        self._started.update(dict.fromkeys(batch, (batch, wait)))


class ZipReader:
    """Stands for PyTorch's reader of an archive, which has accepted the file and answers all other calls."""

    def __init__(self, original: Any, file: Any, checkpoint: Checkpoint, max_bytes: float) -> None:
        self._original, self._file, self._checkpoint, self._max_bytes = original, file, checkpoint, max_bytes
        self._offsets_asked = itertools.count()
        self._ahead: _ReadAhead | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __enter__(self) -> "ZipReader":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._ahead:
            self._ahead.close()

    def get_record_offset(self, name: str) -> Any:
        """For a mapped file. PyTorch takes a round trip for each, unless it computes them all from the first."""
        found = self._records.get(name) if next(self._offsets_asked) else None
        return found.start if found else self._original.get_record_offset(name)

    def get_storage_from_record(self, name: str, size: int, kind: Any) -> Any:
        self._ahead = self._ahead or _ReadAhead(self._checkpoint, self._records.values(), self._max_bytes)
        found = self._records.get(name)
        data = self._ahead.take(found) if found and len(found) == size and kind is torch.UntypedStorage else None
        if data is None:
            return self._original.get_storage_from_record(name, size, kind)
        return data.set_(data.untyped_storage()[:size])  # a slice cannot be resized, and nor can PyTorch's own

    @functools.cached_property
    def _records(self) -> dict[str, range]:
        return with_fallback(self._find_records, dict)

    def _find_records(self) -> dict[str, range]:
        """Where the uncompressed storages lie, in the order of their numbers, which is that of their use."""
        with zipfile.ZipFile(self._file) as archive:
            members = archive.infolist()
        if len({each.filename.lower() for each in members}) < len(members):  # PyTorch might choose another one
            return {}
        prefix = members[0].filename.partition("/")[0] + "/"
        headers = {
            each: range(each.header_offset, each.header_offset + _LOCAL_HEADER.size)
            for each in sorted(members, key=lambda each: (len(each.filename), each.filename))
            if each.filename.startswith(f"{prefix}data/") and _is_plain(each)
        }
        records, ahead = {}, _ReadAhead(self._checkpoint, headers.values(), PREFETCH_BYTES)
        try:
            for member, header in headers.items():
                if (data := ahead.take(header)) is None:
                    return {}
                signature, *lengths = _LOCAL_HEADER.unpack(bytes(data.tolist()))
                start = header.stop + sum(lengths)
                if signature == b"PK\3\4" and start + member.file_size <= self._checkpoint.bytes:
                    records[member.filename.removeprefix(prefix)] = range(start, start + member.file_size)
        finally:
            ahead.close()
        # The two parsers might disagree about where an archive starts that has another before it.
        agree = all(self._original.get_record_offset(name) == records[name].start for name in list(records)[:1])
        return records if agree else {}


def _is_plain(member: zipfile.ZipInfo) -> bool:
    is_scrambled = member.flag_bits & 0x61  # encrypted, or a patch
    return (
        member.compress_type == zipfile.ZIP_STORED and not is_scrambled and 0 < member.file_size == member.compress_size
    )


class SequentialFile(io.RawIOBase):
    """For the older form, which PyTorch reads from front to back."""

    def __init__(self, file: Any, checkpoint: Checkpoint) -> None:
        size = checkpoint.bytes
        self._blocks = [range(start, min(start + _BATCH_BYTES, size)) for start in range(0, size, _BATCH_BYTES)]
        self._file, self._ahead = file, _ReadAhead(checkpoint, self._blocks, PREFETCH_BYTES)
        self._position, self._number = 0, -1
        self._data: torch.Tensor | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._file.seek(self._position)
        self._position = int(self._file.seek(offset, whence))
        return self._position

    def readinto(self, buffer: Any) -> int:
        number, skipped = divmod(self._position, _BATCH_BYTES)
        if number != self._number:
            self._number = number
            self._data = self._ahead.take(self._blocks[number]) if number < len(self._blocks) else None
        if self._data is None:
            self._file.seek(self._position)
            count: int = self._file.readinto(buffer)
        else:
            part = self._data.numpy()[skipped : skipped + len(buffer)]
            buffer[: (count := len(part))] = part
        self._position += count
        return count

    def close(self) -> None:
        self._ahead.close()
        super().close()
