"""Runs in SGLang's Python: its real settings, pools, factory and cache controllers, with device pools on the CPU.

Each `check_` function runs in a fork, and leaves its outcome in a folder of its name.
"""

import contextlib
import importlib
import os
import sys
import threading
import time
import traceback
from pathlib import Path
from types import SimpleNamespace
from unittest import TestCase, mock

import torch
from sglang.srt import runtime_context as context
from sglang.srt.configs.mamba_utils import Mamba2CacheParams, Mamba2StateShape
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.managers.cache_controller import HiCacheController
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolTransfer
from sglang.srt.mem_cache.hybrid_cache import hybrid_pool_assembler as assembler
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
from sglang.srt.mem_cache.pool_host import common
from sglang.srt.mem_cache.pool_host.group import HostPoolGroup
from sglang.srt.mem_cache.utils import get_hash_str
from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater

PAGE = 16
TOKENS = list(range(4 * PAGE))
KEYS = get_hash_str(TOKENS, page_size=PAGE)
BACKEND = {"backend_name": "tensorlift", "module_path": "tensorlift.integrations.sglang"}
BACKEND |= {"class_name": "TensorliftStorage", "lookup_timeout": 60}
HOME = Path(sys.argv[1])

raises = TestCase().assertRaisesRegex


def device_pool(mla, dtype):
    sizes = {"size": 16 * PAGE, "page_size": PAGE, "dtype": dtype, "layer_num": 2, "device": "cpu"}
    if mla:
        return memory_pool.MLATokenToKVPool(**sizes, kv_lora_rank=32, qk_rope_head_dim=8, enable_memory_saver=False)
    return memory_pool.MHATokenToKVPool(**sizes, head_num=2, head_dim=8, enable_memory_saver=False)


def mamba_entry(layout):
    sizes = {"intermediate_size": 16, "n_groups": 1, "num_heads": 2, "head_dim": 8, "state_size": 4, "conv_kernel": 4}
    params = Mamba2CacheParams(shape=Mamba2StateShape.create(tp_world_size=1, **sizes), layers=[2])
    pool = memory_pool.MambaPool(size=4, spec_state_size=0, cache_params=params, mamba_layer_ids=[2], device="cpu")
    host = assembler.build_mamba_host_pool(pool, assembler._mamba_info(pool), host_size=0, layout=layout)
    return assembler.build_pool_entry(
        name="mamba", host_pool=host, device_pool=pool, layer_mapping={2: 0}, transfer_layer_id_max=3
    )


class Server:
    """One rank's cache controller, whose host pools start with random bytes."""

    def __init__(self, mla=False, hybrid=False, dtype=torch.bfloat16, rank=0, ranks=1, extra=(), **arguments):
        usual = {"model_path": str(HOME / "model"), "hicache_mem_layout": "page_first", "tp_size": ranks}
        usual["hicache_ratio"] = 2.0
        with (
            context.get_context().override_server_args(**usual | arguments),
            context.get_parallel().override(tp_rank=rank, pp_rank=0, attn_dcp_rank=0),
        ):
            pool = device_pool(mla, dtype)
            self.host = host = assembler.build_kv_host_pool(kv_pool=pool, page_size=PAGE)
            if hybrid:
                layers = {"layer_mapping": {0: 0, 1: 1}, "transfer_layer_id_max": 3}
                anchor = assembler.build_pool_entry(
                    name="kv", host_pool=host, device_pool=pool, is_anchor=True, **layers
                )
                host = HostPoolGroup([anchor, mamba_entry("page_first")])
                self.mamba = host.get_pool("mamba")
                self.mamba.pin_memory = False
                randomize(self.mamba.temporal_buffer, *self.mamba.conv_buffer)
            randomize(self.host.kv_buffer)
            self.controller = (HybridCacheController if hybrid else HiCacheController)(
                PagedTokenToKVPoolAllocator(pool.size, PAGE, dtype, "cpu", pool, False),
                host,
                PAGE,
                torch.distributed.group.WORLD,
                threading.Event(),
                storage_backend="dynamic",
                model_name="served",
                storage_backend_extra_config=BACKEND | {"folders": "store"} | dict(extra),
            )
        self.storage = self.controller.storage_backend

    def pages(self, slots):
        return [bytes_of(self.host.get_data_page(int(slot))) for slot in slots[::PAGE]]

    def save(self, pages=4, **more):
        slots = self.host.alloc(pages * PAGE)
        self.controller.write_storage(slots, TOKENS[: len(slots)], KEYS[:pages], **more)
        self.saved = self.controller.ack_backup_queue.get(timeout=60).completed_tokens
        return self.pages(slots)

    def load(self, **more):
        """As the radix cache does: ask, allocate for the hit, then transfer. Returns the pages that arrived."""
        self.host.alloc(PAGE)  # so that pages land elsewhere than they came from
        hybrid = isinstance(self.controller, HybridCacheController)
        self.controller.prefetch(SimpleNamespace(rid="a") if hybrid else "a", TOKENS, **more)
        operation = self.operation = self.controller.prefetch_hit_queue.get(timeout=60)
        if not operation.storage_hit_count:
            return []
        operation.host_indices, tokens = self.host.alloc(operation.storage_hit_count), 0
        self.controller.prefetch_buffer.put(operation)
        while not (ack := self.controller.ack_prefetch_queue.get(timeout=60)).completed_req:
            tokens = max(tokens, ack.completed_tokens or 0)
        return self.pages(operation.host_indices[:tokens])


def randomize(*tensors):
    for tensor in tensors:
        tensor.view(torch.uint8).random_()


def bytes_of(tensor):
    return tensor.contiguous().view(torch.uint8).numpy().tobytes()


def entries():
    return {path for path in Path("store").rglob("*") if path.is_file() and path.stat().st_size > 1000}


def state(slot):
    return {"extra_pools": [PoolTransfer("mamba", torch.tensor([slot]), None, ["?"], PoolHitPolicy.TRAILING_PAGES)]}


def save_with_state(server, pages):
    pools = state(pages)
    pools["extra_pools"][0].keys = [KEYS[pages - 1]]
    return server.save(pages, **pools), bytes_of(server.mamba.get_data_page(pages))


def check_every_layout_returns_its_own_pages_after_a_restart():
    layouts = [(mla, each) for mla in (False, True) for each in ("layer_first", "page_first", "page_first_direct")]
    for mla, layout in [*layouts, (False, "page_head")]:
        first = Server(mla, hicache_mem_layout=layout)
        assert first.load() == []
        pages = first.save(3)
        first.controller.detach_storage_backend()
        assert Server(mla, hicache_mem_layout=layout).load() == pages


def check_other_weights_dtypes_settings_and_ranks_share_nothing():
    others = [
        {},
        {"model_path": str(HOME / "other")},
        {"dtype": torch.float16},
        {"dtype": torch.float8_e4m3fn},
        {"dtype": torch.float8_e5m2},
        {"json_model_override_args": '{"rope_theta": 5}'},
        {"attention_backend": "triton"},
        {"ranks": 2},
        {"ranks": 2, "rank": 1},
        {"extra": {"namespace": "mine"}},
        {"lora_paths": [LoRARef(lora_id="same", lora_name="a", lora_path=str(HOME / "model"))]},
        {"lora_paths": [LoRARef(lora_id="same", lora_name="a", lora_path=str(HOME / "other"))]},
    ]
    saved = []
    for each in others:
        server = Server(**each)
        assert server.load() == [], each
        saved.append(server.save())
    assert [Server(**each).load() for each in others] == saved
    assert Server(model_path=str(HOME / "copy"), port=1234, disable_cuda_graph=True).load() == saved[0]


def check_mla_ranks_share_pages_but_not_recurrent_state():
    saved = [save_with_state(Server(True, True, rank=rank, ranks=2), 3) for rank in (0, 1)]
    for rank in (0, 1):
        server = Server(True, True, rank=rank, ranks=2)
        assert server.load(**state(0)) == saved[0][0]
        assert bytes_of(server.mamba.get_data_page(0)) == saved[rank][1]


def check_hybrid_hit_ends_where_a_state_is_stored():
    first = Server(hybrid=True)
    _, (_, kept) = save_with_state(first, 1), save_with_state(first, 3)
    first.save(4)
    server = Server(hybrid=True)
    assert len(server.load(**state(0))) == 3
    assert server.operation.pool_storage_result.restorable_prefix_pages == [1, 3]
    assert bytes_of(server.mamba.get_data_page(0)) == kept
    window = PoolTransfer("mamba", keys=["?", "?"], hit_policy=PoolHitPolicy.TRAILING_PAGES)
    for transfer in (window, PoolTransfer("mamba")):
        assert server.storage.batch_exists_v2(KEYS, [transfer]).restorable_prefix_pages == [1]


def check_pool_that_gives_only_copies_is_stored_too():
    with mock.patch.object(assembler.MambaPoolHost, "get_page_buffer_meta", side_effect=NotImplementedError):
        pages, kept = save_with_state(Server(hybrid=True), 2)
        server = Server(hybrid=True)
        assert (server.load(**state(0)), bytes_of(server.mamba.get_data_page(0))) == (pages, kept)


def check_flat_pages_are_never_read_as_pages_in_place():
    server = Server(hicache_mem_layout="layer_first")
    page = server.host.get_data_page(0)
    assert server.storage.set(KEYS[0], page)
    assert [server.storage.exists(key) for key in KEYS[:2]] == [True, False]
    assert bytes_of(server.storage.get(KEYS[0], torch.empty_like(page))) == bytes_of(page)
    assert server.load() == []


def check_damaged_page_ends_the_hit():
    server = Server()
    pages = server.save(2)
    before = entries()
    server.save(3)
    (third,) = entries() - before
    data = third.read_bytes()
    third.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    assert len(Server().load()) == len(pages)


def check_full_disk_fails_the_save_and_no_thread():
    server = Server(extra={"min_free": "1000TiB"})
    server.save()
    assert (server.saved, server.load(), server.controller.dead_storage_workers()) == (0, [], [])


def check_eviction_takes_the_end_of_a_prefix_that_was_saved_in_parts():
    server = Server(extra={"capacity": "128KiB"})
    server.save(2)
    slots = server.host.alloc(2 * PAGE)
    server.controller.write_storage(slots, TOKENS[2 * PAGE :], KEYS[2:], prefix_keys=KEYS[:2])
    server.controller.ack_backup_queue.get(timeout=60)
    for other in range(100):
        if not all(found := list(map(server.storage.exists, KEYS))):
            break
        server.storage.batch_set_v1([str(other)], slots[:PAGE])
    assert (found[0], found[3]) == (True, False)
    assert found == sorted(found, reverse=True)


def check_updated_weights_find_only_their_own_pages():
    server = Server()
    server.save()
    for name in ("update_weights_from_tensor", "update_weights_from_disk", "load_weights_from_distributed"):
        with contextlib.suppress(AttributeError):  # there is no model, and a failed update may be half done too
            getattr(WeightUpdater, name)(None)
        assert server.load() == []
        assert server.save(1) == server.load() == Server().load()
    server.storage.clear()
    assert server.load() == []


def check_files_that_changed_since_the_start_are_not_trusted():
    time.sleep(1.1)  # a process's start time is this coarse
    model = write_model(Path("new"), b"1")
    Server(model_path=model).save()
    assert Server(model_path=model).load() == []


def check_unknown_weights_need_a_name():
    class Scheduler:
        weight_updater = None

        def attach(self):
            return Server()

    for start in (Scheduler().attach, lambda: Server(load_format="dummy"), lambda: Server(model_path="no/where")):
        with raises(ValueError, 'Set "weights_id"'):
            start()
    named = [Server(load_format="dummy", extra={"weights_id": name}) for name in "aab"]
    pages = named[0].save()
    assert [each.load() for each in named[1:]] == [pages, []]


def check_wrong_setting_is_named():
    with raises(ValueError, "names no folder"):
        Server(extra={"folders": ""})
    with raises(TypeError, "share in --hicache-storage-backend-extra-config is 'false'"):
        Server(extra={"share": "false"})
    with mock.patch.object(context, "get_mm", side_effect=AttributeError("get_mm")), raises(ValueError, "has changed"):
        Server()


def write_model(folder, weights):
    folder.mkdir()
    (folder / "model.safetensors").write_bytes(weights)
    return str(folder)


def run(check):
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        check()
    except BaseException:
        return traceback.format_exc()
    return "passed"


if __name__ == "__main__":
    for name, weights in (("model", b"1"), ("copy", b"1"), ("other", b"2")):
        write_model(HOME / name, weights)
    importlib.import_module("tensorlift.integrations.sglang")
    common.ALLOC_MEMORY_FUNCS["cpu"] = lambda dims, dtype, **_: torch.empty(dims, dtype=dtype)  # no GPU to pin for
    time.sleep(1.1)
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            (HOME / name).mkdir()
            if not os.fork():
                os.chdir(HOME / name)
                Path("outcome").write_text(run(check))
                os._exit(0)
            os.wait()
