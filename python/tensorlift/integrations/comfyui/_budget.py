"""One streamer for each device, whose budgets follow what ComfyUI allows."""

import os
from collections.abc import Collection
from typing import ClassVar

import comfy.model_management
import torch

from ... import _native
from ..._checkpoint import Checkpoint
from ..._recipes import Recipe
from ..._stream import Streamer
from ._files import total_ram


class Budget:
    """Blocks go by their numbers, so that it refers to no model."""

    every: ClassVar[dict[torch.device, "Budget"]] = {}

    def __init__(self, device: torch.device) -> None:
        given = os.environ.get("TENSORLIFT_COMFYUI_RAM")
        self._given_ram = _native.parse_size(given) if given else None
        self._on_cpu = device.type == "cpu"
        self.streamer = Streamer(device, ram=self._given_ram if self._on_cpu else 0)
        self._remote: set[int] = set()

    @classmethod
    def of(cls, device: torch.device) -> "Budget":
        if device not in cls.every:
            cls.every[device] = cls(device)
        return cls.every[device]

    def add(self, module: torch.nn.Module, checkpoint: Checkpoint, recipes: list[Recipe]) -> set[int]:
        """Returns the numbers of its blocks."""
        before = self.streamer.stats()
        if not self._on_cpu:  # the last model's budget says nothing of this one's, which `fit` sets before it runs
            half = comfy.model_management.get_total_memory(self.streamer.device) // 2
            self.streamer.resize(max(half, before["least_vram"], before["used"]["vram"]), before["budget"]["ram"])
        self.streamer._add(module, checkpoint, recipes, os.path.basename(checkpoint.files[0]))
        known = {block["number"] for block in before["blocks"]}
        added = {block["number"] for block in self.streamer.stats()["blocks"]} - known
        if checkpoint.remote:
            self._remote |= added
        return added

    def fit(self, blocks: Collection[int], reserve: float | None) -> int:
        """Sets the budgets for running these blocks with `reserve` left free, and returns the device's."""
        report = self.streamer.stats()
        least, vram = report["least_vram"], None
        if reserve is not None:
            free = comfy.model_management.get_free_memory(self.streamer.device)
            vram = max(int(report["used"]["vram"] + free - reserve), least)
        ram = self._given_ram
        if ram is None and vram is not None and not self._on_cpu:
            sizes = {block["number"]: block["bytes"] for block in report["blocks"]}
            running, remote = (sum(sizes.get(number, 0) for number in some) for some in (blocks, self._remote))
            limit = min(total_ram() // 3, int(comfy.model_management.MAX_PINNED_MEMORY))
            ram = pinned_ram(running - (vram - least), remote, limit)
        self.streamer.resize(vram, ram)
        return self.streamer.stats()["budget"]["vram"]

    def held_by(self, blocks: Collection[int]) -> int:
        listed = self.streamer.stats()["blocks"]
        return sum(block["bytes"] for block in listed if block["number"] in blocks and block["current"] == "device")

    def unclaimed(self, size: int) -> int:
        """What a model of this size will yet take of the budget."""
        report = self.streamer.stats()
        return max(0, min(report["budget"]["vram"], size + report["least_vram"]) - report["used"]["vram"])

    def keep_only(self, blocks: Collection[int]) -> None:
        self.streamer.trim(vram=self.held_by(blocks))

    def give_back(self, vram: float = 0, ram: float = 0) -> int:
        """Returns the bytes that it freed."""
        before = self.streamer.stats()["used"]
        self.streamer.trim(int(max(0, before["vram"] - vram)), int(max(0, before["ram"] - ram)) if ram else None)
        after = self.streamer.stats()["used"]
        return before["vram"] + before["ram"] - after["vram"] - after["ram"]


def pinned_ram(overflow: int, remote: int, limit: int) -> int:
    """RAM holds what the running model has beyond the GPU's share.

    Idle models are left to the page cache, which the kernel can take back. Remote ones never enter that, and get RAM.
    """
    return max(0, min(max(overflow, remote), limit))
