"""What `group=` changes in `load` and `load_into`. Without a group, it imports no framework."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import _read
from .._checkpoint import Checkpoint
from .._types import Group, Path

if TYPE_CHECKING:
    from .team import Team


class Opened(NamedTuple):
    checkpoint: Checkpoint
    read: Callable[..., list[Any]]
    """`_read.read`, or what takes its place in a team."""
    team: "Team | None"


@contextlib.contextmanager
def opened(source: Path, group: Group, io: str | None, cache: Path | None, variant: str | None) -> Iterator[Opened]:
    """In a group, every rank has the same checkpoint, and an exception inside the block is raised on all of them."""
    if group is None:
        with Checkpoint(source, variant=variant, cache=cache) as checkpoint:
            yield Opened(checkpoint, _read.read, None)
        return
    from . import agreement, exchange
    from .team import Team

    with Team(group) as team, Checkpoint(source, variant=variant, cache=cache) as checkpoint:
        agreement.agree(team, [checkpoint], io)
        yield Opened(checkpoint, functools.partial(exchange.read, team), team)
