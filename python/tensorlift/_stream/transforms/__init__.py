"""Weight transforms: how a streamed weight is computed from stored tensors at each use.

`stored` derives them for any module by matching names, and `lazy` by recording what a library's own loader does.
"""

from typing import NamedTuple

import torch

from ..._core.checkpoint import Checkpoint
from ..._io.matching import Slot
from ..._io.transforms import Compute, Plan, Source, load_all, mode_independent
from ..._io.transforms.lazy import Record


def aligned(size: int) -> int:
    """As PyTorch aligns tensors. Kernels are chosen by alignment, so less could change a result's last bits."""
    return size + -size % 512


class WeightTransform(NamedTuple):
    slots: list[Slot]
    """The attributes that hold the weight. The first one's tensor has its shape and dtype."""
    sources: tuple[Source, ...]
    compute: Compute | None = None
    """Runs on the device at each use, and must not change its sources. If None, the only source is the weight."""
    is_edited: bool = False
    """Whether the caller assigns other values at once, so that the sources are never the weight."""
    record: Record | None = None
    """What `compute` does, where that is known."""
    is_fixed: bool = False
    """Whether the same sources always give the same values, which may then be kept."""

    @property
    def is_joined(self) -> bool:
        """Whether the sources, end to end, are the weight."""
        return bool(self.record and self.record.is_joined() and self.slots[0].tensor.is_contiguous())

    @property
    def has_steps(self) -> bool:
        """Whether `compute` does more than decode one stored weight."""
        return bool(self.record and self.record.has_steps())

    @property
    def decode_rows(self) -> Compute | None:
        """For a quantised matrix whose rows stand alone: the values of any number of stored rows."""
        return self.record.row_decoder() if self.record else None

    def split(self) -> list[Plan] | None:
        """A plan for each index of the first axis, such as each expert, if the weight can be cut so.

        Each function gives that part from its own sources alone, in `out=` if that is given.
        """
        if self.is_edited or self.slots[0].tensor.dim() < 2:
            return None
        if self.compute is None:
            return [((self.sources[0]._replace(at=at),), None) for at in range(self.sources[0].entry.shape[0])]
        plans = self.record.split() if self.record else None
        return plans and [(sources, compute and mode_independent(compute)) for sources, compute in plans]

    def load(self, checkpoint: Checkpoint, device: torch.device) -> torch.Tensor:
        return load_all(checkpoint, [(self.sources, self.compute)], device)[0]

    def slot_bytes(self) -> int:
        return sum(aligned(each.size()) for each in self.sources)

    def scratch_bytes(self) -> int:
        tensor = self.slots[0].tensor
        return aligned(tensor.numel() * tensor.element_size()) if self.compute else 0
