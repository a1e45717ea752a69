"""What `group=` changes in `load` and `load_into`. Without a group, it imports no framework."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ..._core import read as _read
from ..._core.checkpoint import Checkpoint
from ..._core.types import Group, Path, Progress

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from .communicator import Communicator


class OpenSource(NamedTuple):
    checkpoint: Checkpoint
    read: Callable[..., list[Any]]
    """Takes requests and a framework, as `_read.read` does. In a group every rank calls it, with its own requests."""
    comm: "Communicator | None"

    def read_step(self, requests: Sequence[_read.Request]) -> list[Any]:
        """For ranks that may make different numbers of calls. Each then calls `serve_other_ranks`."""
        if self.comm:
            self.comm.gather(True)
        return self.read(requests)

    def serve_other_ranks(self) -> None:
        """Reads for the other ranks until they have ended too."""
        while self.comm and any(self.comm.gather(False)):
            self.read([])


class _OpenAlone:
    """A class, since a generator would add a tenth to a small load."""

    def __init__(self, checkpoint: Checkpoint, io: str | None, progress: Progress) -> None:
        self._checkpoint, self._io, self._progress = checkpoint, io, progress

    def __enter__(self) -> OpenSource:
        return OpenSource(self._checkpoint, self._read, None)

    def __exit__(self, *exception: object) -> None:
        self._checkpoint.close()

    def _read(self, requests: Sequence[_read.Request], framework: str = "pt") -> list[Any]:
        return _read.read(self._checkpoint, requests, framework, io=self._io, progress=self._progress)


def open_source(
    source: Path, group: Group, io: str | None, cache: Path | None, variant: str | None, progress: Progress
) -> contextlib.AbstractContextManager[OpenSource]:
    """In a group, every rank has the same headers, and an exception inside the block is raised on all of them."""
    if group is None:
        return _OpenAlone(Checkpoint(source, variant=variant, cache=cache), io, progress)
    return _open_shared(source, group, io, cache, variant, progress)


@contextlib.contextmanager
def _open_shared(
    source: Path, group: "ProcessGroup", io: str | None, cache: Path | None, variant: str | None, progress: Progress
) -> Iterator[OpenSource]:
    def read_shared(requests: Sequence[_read.Request], framework: str = "pt") -> list[Any]:
        return Exchange(comm, checkpoint, requests, framework, io).read(progress)

    from .communicator import Communicator
    from .exchange import Exchange

    with Communicator(group) as comm, Checkpoint(source, variant=variant, cache=cache) as checkpoint:
        comm.check_same_checkpoint([checkpoint])
        yield OpenSource(checkpoint, read_shared, comm)
