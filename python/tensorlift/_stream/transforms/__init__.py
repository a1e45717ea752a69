"""Weight transforms: how a streamed weight is computed from stored tensors at each use.

`stored` derives them for any module by matching names, and `lazy` by recording what a library's own loader does.
"""

from typing import NamedTuple

import torch

from ..._core.checkpoint import Checkpoint
from ..._io.matching import Slot
from ..._io.transforms import Compute, Source, load_all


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

    def load(self, checkpoint: Checkpoint, device: torch.device) -> torch.Tensor:
        return load_all(checkpoint, [(self.sources, self.compute)], device)[0]

    def slot_bytes(self) -> int:
        return sum(aligned(each.size()) for each in self.sources)

    def scratch_bytes(self) -> int:
        tensor = self.slots[0].tensor
        return aligned(tensor.numel() * tensor.element_size()) if self.compute else 0
