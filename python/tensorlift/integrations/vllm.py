"""vLLM's `--load-format tensorlift`: its default loader, with the engine in place of its safetensors reader."""

import copy
import re
from collections.abc import Iterator
from typing import Any

import torch
from vllm.model_executor.model_loader import default_loader, register_model_loader, weight_utils
from vllm.platforms import current_platform

from .._torch import resolve
from . import _choice
from ._host import Host
from ._queue import WINDOW_BYTES, Queue


def register() -> None:
    """vLLM calls this in each of its processes, through the `vllm.general_plugins` entry point."""
    register_model_loader("tensorlift")(TensorliftLoader)


class TensorliftLoader(default_loader.DefaultModelLoader):  # type: ignore[misc]
    def __init__(self, load_config: Any) -> None:
        config = copy.copy(load_config)
        config.load_format = "auto"  # so that vLLM picks, and downloads, the same files as by default
        super().__init__(config)
        if config.model_loader_extra_config.get("enable_multithread_load"):
            raise ValueError("enable_multithread_load chooses another reader than Tensorlift's. Leave it out.")

    def _get_weights_iterator(self, source: Any) -> Any:
        # vLLM chooses the files and its reader in one method, which returns before anything is read.
        host = Host("vllm")
        host.replace(default_loader, "safetensors_weights_iterator", self._weights)
        try:
            return super()._get_weights_iterator(source)
        finally:
            host.restore()

    def _weights(self, paths: list[str], *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.Tensor]]:
        """In vLLM's own order. Each tensor owns its memory, and at most a window of them waits to be taken."""
        flattened = getattr(self.load_config, "safetensors_load_strategy", None) == "torchao"
        readers = None if flattened else _choice.open_files(sorted(paths, key=_naturally))
        if readers is None:
            yield from weight_utils.safetensors_weights_iterator(paths, *args, **kwargs)
            return
        device = resolve(self.load_config.device or _device())
        experts = kwargs.get("local_expert_ids")
        with Queue(WINDOW_BYTES) as queue:
            weights = [
                (name, queue.add(reader, name, device, None))
                for reader in readers
                for name in sorted(reader.checkpoint.tensors)
                if experts is None or not weight_utils.should_skip_weight(name, experts)
            ]
            for name, take in weights:
                yield name, take()


def _device() -> str:
    return "cuda" if current_platform.is_cuda_alike() else "cpu"


def _naturally(path: str) -> list[int | str]:
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]+)", path))]
