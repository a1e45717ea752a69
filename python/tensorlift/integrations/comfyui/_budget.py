"""One streamer for each device, whose budgets follow what ComfyUI allows."""

import os
from collections.abc import Collection
from typing import ClassVar

import comfy.sd
import torch

from ... import Streamer
from ..._internal import Checkpoint
from ..._internal.stream import WeightTransform
from ._files import total_ram


class Budget:
    """It identifies blocks by number, so that it keeps no model alive."""

    by_device: ClassVar[dict[torch.device, "Budget"]] = {}

    def __init__(self, device: torch.device) -> None:
        self._on_cpu = device.type == "cpu"
        self.streamer = Streamer(device, ram=None if self._on_cpu else 0)
        self._remote: set[int] = set()

    @classmethod
    def of(cls, device: torch.device) -> "Budget":
        if device not in cls.by_device:
            cls.by_device[device] = cls(device)
        return cls.by_device[device]

    def add(self, module: torch.nn.Module, checkpoint: Checkpoint, transforms: list[WeightTransform]) -> set[int]:
        """Returns the numbers of its blocks."""
        before = self.streamer.stats()

        def add_within(share: float) -> None:
            if not self._on_cpu:  # the last model's budget says nothing of this one's, which `fit` sets before it runs
                vram = int(comfy.model_management.get_total_memory(self.streamer.device) * share)
                self.streamer.resize(max(vram, before["least_vram"], before["used"]["vram"]), before["budget"]["ram"])
            self.streamer._add(module, checkpoint, transforms, os.path.basename(checkpoint.files[0]))

        try:
            add_within(0.5)
        except ValueError:  # one weight is larger, as Gemma 3's embedding is on a GPU of 4 GB
            add_within(1)
        known = {block["number"] for block in before["blocks"]}
        added = {block["number"] for block in self.streamer.stats()["blocks"]} - known
        if checkpoint.remote:
            self._remote |= added
        return added

    def fit(self, reserve: float) -> None:
        """Sets the budgets so that `reserve` is left free on the device."""
        if self._on_cpu:
            return  # the streamer follows the available RAM by itself
        report = self.streamer.stats()
        free = comfy.model_management.get_free_memory(self.streamer.device)
        vram = max(int(report["used"]["vram"] + free - reserve), report["least_vram"])
        remote = sum(block["bytes"] for block in report["blocks"] if block["number"] in self._remote)
        self.streamer.resize(vram, pinned_ram(remote, total_ram(), int(comfy.model_management.MAX_PINNED_MEMORY)))

    def held_by(self, blocks: Collection[int]) -> int:
        listed = self.streamer.stats()["blocks"]
        return sum(block["bytes"] for block in listed if block["number"] in blocks and block["current"] == "device")

    def keeps(self, blocks: Collection[int]) -> bool:
        """Whether all of them are to stay on the device."""
        return all(each["planned"] == "device" for each in self.streamer.stats()["blocks"] if each["number"] in blocks)

    def still_needed(self, size: int) -> int:
        """How much more of the budget a model of this size will take."""
        report = self.streamer.stats()
        return max(0, min(report["budget"]["vram"], size + report["least_vram"]) - report["used"]["vram"])

    def keep_only(self, blocks: Collection[int]) -> None:
        self.streamer.trim(vram=self.held_by(blocks))

    def release(self, vram: float = 0, ram: float = 0) -> int:
        """Returns the bytes that it freed."""
        before = self.streamer.stats()["used"]
        self.streamer.trim(int(max(0, before["vram"] - vram)), int(max(0, before["ram"] - ram)) if ram else None)
        after = self.streamer.stats()["used"]
        return before["vram"] + before["ram"] - after["vram"] - after["ram"]


def pinned_ram(remote: int, total: int, comfyuis_limit: int) -> int:
    """Only weights on a network volume get pinned RAM, since they bypass the page cache.

    The page cache feeds a sampler as fast, the kernel can reclaim it, and it needs no pinning for each expert.
    """
    return max(0, min(remote, total // 3, comfyuis_limit))
