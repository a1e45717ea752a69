"""vLLM's `--load-format tensorlift`: its default loader, with the engine in place of its readers."""

import contextlib
import contextvars
import copy
import functools
import os
import re
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
from vllm import distributed
from vllm.model_executor.model_loader import default_loader, weight_utils
from vllm.platforms import current_platform

from .._internal import Checkpoint
from .._internal.torch import NamedTensors, iterate_tensors
from ..safetensors._open import require_safetensors
from ._patching import fallback as _fallback
from ._patching import packed as _packed
from ._patching.host import Host
from ._patching.probe import Probe, in_self_test

# Engram's tables, which vLLM keeps in RAM or in their files. One may be larger than a GPU.
_HOST_TABLE = re.compile(r"(engram(_layer)?\.(embed|multi_head_embedding)|ngram_embedding)\.")

_loader: contextvars.ContextVar["TensorliftLoader | None"] = contextvars.ContextVar("loader", default=None)

_FEATURE = "the weight loader"
_host = Host("vllm")
_probe = Probe(_host, _FEATURE, "vllm_loader")
_PICKLES = "the loader of PyTorch checkpoints"
_pickle_probe = Probe(_host, _PICKLES, "vllm_pickle_loader")


class TensorliftLoader(default_loader.DefaultModelLoader):  # type: ignore[misc]
    def __init__(self, load_config: Any) -> None:
        config = copy.copy(load_config)
        config.load_format = "auto"  # so that vLLM picks, and downloads, the same files as by default
        super().__init__(config)
        if config.model_loader_extra_config.get("enable_multithread_load"):
            raise ValueError("enable_multithread_load chooses another reader than Tensorlift's. Leave it out.")
        self._iterators = contextlib.ExitStack()

    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        with self._iterators:  # if the model fails on this rank, closing them tells the others
            super().load_weights(model, model_config)

    def _get_weights_iterator(self, source: Any) -> Any:
        _install_hook(_PICKLES, "pt_weights_iterator", "_pickled_weights")
        if _install_hook(_FEATURE, "safetensors_weights_iterator", "_weights"):
            _probe.passes()  # here too, to report a hook that vLLM no longer calls
        token = _loader.set(self)
        try:
            return super()._get_weights_iterator(source)
        except RuntimeError:  # it has found no weights
            if not (path := _packed.find(source.model_or_path, getattr(source, "subfolder", None), "model", None)):
                raise
        finally:
            _loader.reset(token)
        return ((source.prefix + name, tensor) for name, tensor in self._packed_weights(path))

    def _packed_weights(self, path: str) -> NamedTensors:
        def open_files() -> list[Checkpoint]:
            if self._is_flattened():
                _packed.refuse_torchao()
            _packed.require_state_dict(checkpoint := Checkpoint(path))
            return [checkpoint]

        self.counter_before_loading_weights: float = self.counter_before_loading_weights or time.perf_counter()
        experts = getattr(self, "local_expert_ids", None)
        return self._iterate(open_files, list, functools.partial(_is_wanted, experts))

    def _is_flattened(self) -> bool:
        return getattr(self.load_config, "safetensors_load_strategy", None) == "torchao"

    def _weights(self, paths: list[str], *args: Any, **kwargs: Any) -> NamedTensors:
        """In vLLM's own order: some models pair a weight with its scale only if no other module's comes between."""
        return self._iterate(
            lambda: self._open_files(paths),
            lambda: weight_utils.safetensors_weights_iterator(paths, *args, **kwargs),
            functools.partial(_is_wanted, kwargs.get("local_expert_ids")),
        )

    def _pickled_weights(self, paths: list[str], *args: Any, **kwargs: Any) -> NamedTensors:
        return self._iterate(
            lambda: _fallback.with_fallback(lambda: _open_pickles(paths), lambda: None),
            lambda: weight_utils.pt_weights_iterator(paths, *args, **kwargs),
            lambda name: True,
        )

    def _iterate(
        self,
        open_files: Callable[[], list[Checkpoint] | None],
        fallback: Callable[[], Iterable[tuple[str, torch.Tensor]]],
        is_wanted: Callable[[str], bool],
    ) -> NamedTensors:
        is_parallel = distributed.model_parallel_is_initialized() and distributed.get_tp_group().world_size > 1
        is_parallel &= not in_self_test()
        open_files = functools.cache(open_files)
        tensors = iterate_tensors(
            open_files,
            fallback,
            lambda name: is_wanted(name) and not _HOST_TABLE.search(name),
            self.load_config.device or ("cuda" if current_platform.is_cuda_alike() else "cpu"),
            distributed.get_tp_group().device_group if is_parallel else None,  # its ranks load the same files at once
        )
        return self._iterators.enter_context(contextlib.closing(_then_host_tables(tensors, open_files)))

    def _open_files(self, paths: list[str]) -> list[Checkpoint] | None:
        """None if vLLM's own reader must read them."""
        files = None
        if not self._is_flattened() and _fallback.fits_limits(len(paths)) and _fallback.passes(_probe):
            files = [reader.checkpoint for reader in _fallback.open_readers(sorted(paths, key=_natural_order))]
            for file in files:
                require_safetensors(file)
        # vLLM names the shards one by one. Opening their index refuses shards that come from different saves.
        index = os.path.join(os.path.dirname(paths[0]), "model.safetensors.index.json")
        if len(paths) > 1 and os.path.isfile(index):
            Checkpoint(index).close()
        return files


def _then_host_tables(tensors: NamedTensors, open_files: Callable[[], list[Checkpoint] | None]) -> NamedTensors:
    yield from tensors
    for file in open_files() or ():
        if not (names := set(filter(_HOST_TABLE.search, file.tensors))):
            continue
        if file.format == "safetensors" and not file.compressed:  # mapped, so each rank reads only its own rows
            with weight_utils.safe_open(file.files[0], framework="pt") as reader:
                yield from ((name, reader.get_tensor(name)) for name in sorted(names))
        else:
            yield from iterate_tensors(functools.partial(list, [file]), list, names.__contains__, "cpu", None)


def _is_wanted(experts: Any, name: str) -> bool:
    return experts is None or not weight_utils.should_skip_weight(name, experts)


def _open_pickles(paths: list[str]) -> list[Checkpoint] | None:
    """None unless each is a plain state dict, since vLLM hands a model whatever else the file holds."""
    if not _fallback.fits_limits(len(paths)) or not _fallback.passes(_pickle_probe):
        return None
    files = [reader.checkpoint for reader in _fallback.open_readers(paths)]
    is_plain = all(file.format == "pytorch" and not file.wrapper and not file.metadata() for file in files)
    return files if is_plain else None


@functools.cache
def _install_hook(feature: str, reader: str, method: str) -> bool:
    """vLLM picks the files and their reader in one method. The hook changes the reader for a TensorliftLoader only."""
    if not _host.has_hooks(feature, {f"{default_loader.__name__}:{reader}": ""}):
        return False
    original = getattr(default_loader, reader)

    @functools.wraps(original)
    def weights_iterator(*args: Any, **kwargs: Any) -> Any:
        loader = _loader.get()
        return (getattr(loader, method) if loader else original)(*args, **kwargs)

    setattr(default_loader, reader, weights_iterator)
    return True


def _natural_order(path: str) -> list[int | str]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", path))]
