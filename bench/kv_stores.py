"""A paged cache in Llama 8B's or DeepSeek's layout, and the stores that kv.py moves it through."""

import hashlib
import inspect
import math
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

import tensorlift

PAGE = (16, 8, 128)  # tokens, heads, width: 32 KiB of keys or of values
CHUNK_TOKENS = 256  # 32 MiB with 32 layers
LATENT_PAGE = (16, 576)  # 18 KiB for both
LAYOUTS = ("paged", "mla", "views")
LAYER_TOKEN_BYTES = 2 * math.prod(PAGE[1:]) * torch.int16.itemsize


def synchronize(device: str) -> None:
    if device != "cpu":
        torch.cuda.synchronize(device)


class Paged:
    """Each chunk's pages are scattered over the cache. The contents are the same in every process.

    With "views" the same memory is a plain cache of [2, heads, tokens, width] for each layer, as in transformers.
    """

    def __init__(self, tokens: int, layers: int, device: str, layout: str = "paged") -> None:
        pages = tokens // CHUNK_TOKENS * CHUNK_TOKENS // PAGE[0]
        self.device, self.layout = device, layout
        shape = (1, pages, *LATENT_PAGE) if layout == "mla" else (2, pages, *PAGE)
        self.state = torch.empty((layers, *shape), dtype=torch.int16, device=device)
        self.chunks = torch.randperm(pages, generator=torch.Generator().manual_seed(0)).view(-1, 16)
        self.keys = [hashlib.sha256(b"%d" % number).digest()[:16] for number in range(len(self.chunks))]
        for number, layer in enumerate(self.state):
            layer.copy_(self._expected(number))
        synchronize(device)

    def _expected(self, layer: int) -> torch.Tensor:
        """Normal BF16 values with a scale for each channel, as their bits."""
        generator = torch.Generator(self.device).manual_seed(layer)
        values = torch.empty_like(self.state[layer], dtype=torch.bfloat16).normal_(generator=generator)
        scales = values.new_empty(values.shape[3:]).log_normal_(0, 0.5, generator=generator)
        return values.mul_(scales).view(torch.int16)

    def blocks(self) -> list[Any]:
        layers = self.state.view(torch.bfloat16)
        if self.layout == "views":
            plain = layers.view(len(layers), 2, PAGE[1], -1, PAGE[2])
            return [list(chunk) for chunk in plain.split(CHUNK_TOKENS, dim=3)]
        pages = tensorlift.KVPages(list(layers), axis=1)
        return [pages[chunk] for chunk in self.chunks.tolist()]

    def timed_get(self, get: Callable[[], object]) -> float:
        """Bytes per second, after checking every byte."""
        self.state.zero_()
        synchronize(self.device)
        began = time.perf_counter()
        get()
        synchronize(self.device)
        seconds = time.perf_counter() - began
        if not all(torch.equal(layer, self._expected(number)) for number, layer in enumerate(self.state)):
            raise AssertionError("the get left wrong bytes")
        return self.state.nbytes / seconds


# A store is opened for one case: "put", "cold", "cached" or "ram".


class Tensorlift:
    has_ram = True
    note = "checksums verified"
    _warm = False

    def __init__(self, folder: Path, paged: Paged, case: str) -> None:
        size = paged.state.nbytes
        ram = size * 9 // 8 if case == "ram" else None
        self.store = tensorlift.KVStore(folder, namespace="bench", ram=ram, timeout=300, device=paged.device)
        self._paged = paged
        if paged.device != "cpu" and not Tensorlift._warm:
            time.sleep(1)  # the kernels load meanwhile, as they do while a server starts
        Tensorlift._warm = True

    def start(self, move: Callable[..., tensorlift.KVJob]) -> tensorlift.KVJob:
        return move(self._paged.keys, self._paged.blocks())

    def finish(self, job: tensorlift.KVJob) -> None:
        if not all(job.wait()):
            raise AssertionError(f"{set(job.results())}: {self.store.stats()['last_error']}")

    def put(self) -> None:
        self.finish(self.start(self.store.put))

    def get(self) -> None:
        self.finish(self.start(self.store.get))


class Ucm:
    """UCM's pipeline of a pinned buffer and a POSIX store, with a shard for each layer."""

    has_ram = True
    note = "Cache|Posix; no checksums"

    def __init__(self, folder: Path, paged: Paged, case: str) -> None:
        os.environ.update(UCM_LOG_LEVEL="warning", UCM_LOG_TO_FILE="false")
        from ucm.store.pipeline.connector import UcmPipelineStore

        layers, segment = len(paged.state), paged.state[0, 0, 0].nbytes
        segments = 2 * paged.chunks.shape[1]
        files = {"storage_backends": [str(folder)], "block_size": layers * segments * segment}
        self._files = UcmPipelineStore(files | {"store_pipeline": "Posix", "device_id": -1})
        self._store = UcmPipelineStore(
            files
            | {"store_pipeline": "Cache|Posix", "unique_id": f"bench-{case}", "share_buffer_enable": False}
            | {"device_id": torch.device(paged.device).index or 0, "io_direct": case in ("put", "cold")}
            | {"tensor_size_list": [segment] * segments, "shard_size": segments * segment, "timeout_ms": 30_000}
            | {"cache_buffer_capacity_gb": (paged.state.nbytes >> 30) + 2, "cache_load_backend_only": case != "ram"}
        )
        halves = torch.tensor([[half.data_ptr() for half in layer] for layer in paged.state])
        addresses = halves[:, None, :, None] + segment * paged.chunks[None, :, None, :]
        shards = [layer for layer in range(layers) for _ in paged.keys]
        self._keys = paged.keys
        self._task = paged.keys * layers, shards, addresses.reshape(-1, segments).numpy().astype("uint64")

    def put(self) -> None:
        self._store.wait(self._store.dump_data(*self._task))
        while not all(self._files.lookup(self._keys)):  # the wait ends once the bytes have left the GPU
            time.sleep(0.005)

    def get(self) -> None:
        self._store.wait(self._store.load_data(*self._task))


class LMCache:
    """LMCache's engine with its local disk or its pinned tier, and the kernels that it uses for vLLM's pages."""

    has_ram = True
    note = "local disk, 16 threads; no checksums"
    _writer: Any = None  # its index is in memory, so only the engine that wrote the files can find them

    def __init__(self, folder: Path, paged: Paged, case: str) -> None:
        slots = (paged.chunks[:, :, None] * PAGE[0] + torch.arange(PAGE[0])).flatten()
        self._tokens = torch.arange(len(slots))
        self._cache = {"kvcaches": list(paged.state.view(torch.bfloat16)), "slot_mapping": slots.to(paged.device)}
        if case in ("put", "ram"):
            if LMCache._writer:
                LMCache._writer.close()
            LMCache._writer = self._open(None if case == "ram" else folder, paged)
        self._engine = LMCache._writer
        self._disk = self._engine.storage_manager.storage_backends.get("LocalDiskBackend")
        if case == "ram":
            self._engine.store(self._tokens, **self._cache)
        else:
            self._disk.use_odirect = case != "cached"

    @staticmethod
    def _open(folder: Path | None, paged: Paged) -> Any:
        os.environ.update(LMCACHE_LOG_LEVEL="ERROR", LMCACHE_TRACK_USAGE="false")
        import lmcache
        from lmcache.v1.cache_engine import LMCacheEngine
        from lmcache.v1.config import LMCacheEngineConfig
        from lmcache.v1.gpu_connector.gpu_connectors import VLLMPagedMemGPUConnectorV2
        from lmcache.v1.metadata import LMCacheMetadata
        from lmcache.v1.token_database import ChunkedTokenDatabase

        if not inspect.isbuiltin(lmcache.c_ops.multi_layer_kv_transfer):
            LMCache.note = "NOT AT ITS BEST: its kernels did not load"
        gib = paged.state.nbytes / 2**30 + 0.25
        disk = {"local_disk": str(folder), "max_local_disk_size": gib} if folder else {}
        config = LMCacheEngineConfig.from_defaults(
            chunk_size=CHUNK_TOKENS,
            local_cpu=not folder,
            max_local_cpu_size=gib,
            extra_config={"disk_io_threads": 16},
            **disk,
        )
        model = LMCacheMetadata("bench", 1, 1, 0, 0, torch.bfloat16, (len(paged.state), 2, CHUNK_TOKENS, *PAGE[1:]))
        pages = VLLMPagedMemGPUConnectorV2.from_metadata(model, use_gpu=True, device=paged.state.device)
        engine = LMCacheEngine(config, model, ChunkedTokenDatabase(config, model), pages, None, None)
        engine.post_init()
        return engine

    def put(self) -> None:
        self._engine.store(self._tokens, **self._cache)
        while self._disk.disk_worker.put_tasks:  # it returns once the bytes have left the GPU
            time.sleep(0.005)

    def get(self) -> None:
        self._engine.retrieve(self._tokens, **self._cache)


class _Files:
    """A file for each chunk, gathered and scattered on the device, on eight threads."""

    has_ram = False
    note = "8 threads; no checksums"

    def __init__(self, folder: Path, paged: Paged, case: str) -> None:
        self._paged, self._chunks = paged, paged.chunks.to(paged.device)
        self._paths = [folder / key.hex() for key in paged.keys]

    def save(self, chunk: torch.Tensor, path: Path) -> None:
        raise NotImplementedError

    def load(self, path: Path, device: str) -> torch.Tensor:
        raise NotImplementedError

    def _each(self, move: Callable[[torch.Tensor, Path], object]) -> None:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(move, self._chunks, self._paths))

    def put(self) -> None:
        self._each(lambda pages, path: self.save(self._paged.state.index_select(2, pages), path))

    def get(self) -> None:
        self._each(lambda pages, path: self._paged.state.index_copy_(2, pages, self.load(path, self._paged.device)))


class TorchSave(_Files):
    def save(self, chunk: torch.Tensor, path: Path) -> None:
        torch.save(chunk, path)

    def load(self, path: Path, device: str) -> torch.Tensor:
        return torch.load(path, mmap=True, map_location="cpu").to(device)


class Safetensors(_Files):
    def save(self, chunk: torch.Tensor, path: Path) -> None:
        safetensors.torch.save_file({"kv": chunk}, path)

    def load(self, path: Path, device: str) -> torch.Tensor:
        return safetensors.torch.load_file(path, device)["kv"]


PEERS = {"lmcache": LMCache, "ucm": Ucm, "safetensors": Safetensors, "torch.save": TorchSave}
