"""Version 2 entries: blocks of floating-point values are compressed."""

import time

import pytest
import torch

from tensorlift import KVPages, KVStore

KEYS = [b"first", b"second"]
CHUNKS = [[9, 2, 30, 17, 4, 21, 0, 11, 25, 6], [1, 31, 8, 15, 3, 28, 12, 19, 7, 22]]


def stored_bytes(folder):
    return sum(file.stat().st_size for file in folder.glob("*/*.kv"))


def llama(layers):
    pages = KVPages([layer.view(2, 32, 16, 8, 128) for layer in layers], axis=1)
    return [pages[chunk] for chunk in CHUNKS]


def mla(layers):
    pages = KVPages([layer.flatten()[: 32 * 32 * 576].view(32, 32, 576) for layer in layers])
    return [pages[chunk] for chunk in CHUNKS]


def views(layers):
    return [[layer.view(2, 512, 8, 128)[:, start : start + 200, 1:6] for layer in layers] for start in (7, 300)]


def round_trip(folder, blocks_of, state, **options):
    """Returns the stats. The reference is a version 1 entry of the same bits as integers."""
    room, expected = torch.zeros_like(state), torch.zeros_like(state)
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32}[state.element_size()]
    with KVStore(folder / "plain", namespace="test") as store:
        assert all(store.put(KEYS, blocks_of(state.view(integers))).wait())
        assert all(store.get(KEYS, blocks_of(expected.view(integers))).wait())
    with KVStore(folder, namespace="test", **options) as store:
        assert all(store.put(KEYS, blocks_of(state)).wait())
        assert all(store.get(KEYS, blocks_of(room)).wait())
        stats = store.stats()
    assert expected.view(integers).any()
    assert torch.equal(room.view(integers), expected.view(integers))
    return stats


@pytest.mark.parametrize("blocks_of", [llama, mla, views])
@pytest.mark.parametrize("ram", [None, "32MiB"])
def test_bfloat16_takes_under_five_sevenths_of_its_size(tmp_path, device, blocks_of, ram):
    stats = round_trip(tmp_path, blocks_of, torch.randn(3, 1 << 20, device=device).bfloat16(), ram=ram)
    assert stats["stored_bytes"] == stored_bytes(tmp_path) < stats["puts"]["bytes"] / 1.4
    assert stats["ram_bytes"] < stats["puts"]["bytes"] / 1.4
    assert stats["ram_hits"] == (2 if ram else 0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float8_e4m3fn])
def test_other_floats_shrink_too(tmp_path, device, dtype):
    stats = round_trip(tmp_path, llama, torch.randn(2, 1 << 20, device=device).to(dtype))
    assert stored_bytes(tmp_path) < stats["puts"]["bytes"] * 0.9


def test_every_bit_pattern_comes_back(tmp_path, device):
    noise = torch.randint(-(1 << 15), 1 << 15, (8, 1 << 20), dtype=torch.int16, device=device)
    stats = round_trip(tmp_path, llama, noise.view(torch.bfloat16))
    assert stored_bytes(tmp_path) < stats["puts"]["bytes"] * 1.01


def test_capacity_counts_stored_bytes(tmp_path):
    blocks = [[block] for block in torch.randn(28, 1 << 18).bfloat16()]
    with KVStore(tmp_path, namespace="test", capacity=20 << 19) as store:
        assert all(store.put([b"%d" % number for number in range(28)], blocks).wait())
    assert stored_bytes(tmp_path) <= 20 << 19


def test_get_into_another_dtype_misses_and_says_why(tmp_path):
    with KVStore(tmp_path, namespace="test") as store:
        store.put([b"k"], [[torch.ones(1 << 16, dtype=torch.float16)]]).wait()
        job = store.get([b"k"], [[torch.zeros(1 << 16, dtype=torch.bfloat16)]])
        assert (job.wait(), job.results()) == ([False], ["foreign"])
        assert "other dtypes" in store.stats()["last_error"]


@pytest.mark.gpu
@pytest.mark.parametrize("blocks_of", [llama, mla, views])
def test_gpu_and_cpu_write_the_same_entries_and_read_each_others(tmp_path, blocks_of):
    state = torch.randn(16, 1 << 20).bfloat16()
    with KVStore(tmp_path / "warm", namespace="test", device="cuda:0"):
        time.sleep(2)  # for the kernels to load
    for device in ("cpu", "cuda:0"):
        round_trip(tmp_path / device[:3], blocks_of, state.to(device))
        round_trip(tmp_path / "ram" / device[:3], blocks_of, state.to(device), ram="64MiB")
    cpu, gpu = ({file.name: file.read_bytes() for file in (tmp_path / name).glob("*/*.kv")} for name in ("cpu", "cud"))
    assert len(cpu) == 2
    assert cpu == gpu

    victim = next((tmp_path / "cud").glob("*/*.kv"))
    victim.write_bytes(gpu[victim.name][:-1] + bytes([gpu[victim.name][-1] ^ 1]))
    with KVStore(tmp_path / "cud", namespace="test") as store:
        job = store.get(KEYS, blocks_of(torch.zeros_like(state, device="cuda:0")))
        job.wait()
        assert sorted(job.results()) == ["damaged", "ok"]
