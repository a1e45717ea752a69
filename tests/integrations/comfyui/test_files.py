"""Unchanged loaders on a network volume, and a ComfyUI from the future."""

import pytest
import torch
from safetensors.torch import save_file
from support.mounts import mounted

TENSORS = {"a": torch.arange(300_000.0) % 7, "b": torch.ones(5, 3)}
SUMS = {name: tensor.sum().item() for name, tensor in TENSORS.items()}
BYTES = sum(tensor.nbytes for tensor in TENSORS.values())


@pytest.fixture(scope="module")
def volume(checkout, build, tmp_path_factory):
    if not (build / "bench/slowfs").exists():
        pytest.skip("bench/slowfs is not built: it needs libfuse3-dev")
    folder = tmp_path_factory.mktemp("export")
    for name in ("own", "eager", "lazy", "large"):
        save_file(TENSORS, folder / f"{name}.safetensors")
    torch.save(TENSORS, folder / "old.ckpt")
    point = tmp_path_factory.mktemp("mount") / "volume"
    with mounted([build / "bench/slowfs", folder, point, 0, 5000, 5000], point):
        yield point


def read_by_engine(server, build):
    before = server.counters()["engine"]["bytes"]
    return server.run(build), server.counters()["engine"]["bytes"] - before


def test_a_custom_node_that_calls_safetensors_gets_the_network_path(packed, volume):
    assert read_by_engine(packed, lambda graph: graph.OwnLoader(path=f"{volume}/own.safetensors")) == (SUMS, BYTES)


@pytest.mark.parametrize("lazily", [False, True])
def test_comfyuis_loader_gets_the_network_path_and_stays_lazy(packed, volume, lazily):
    path = f"{volume}/{'lazy' if lazily else 'eager'}.safetensors"
    result, read = read_by_engine(packed, lambda graph: graph.HostLoader(path=path, lazily=lazily))
    assert result == {"sums": SUMS, "lazy_from": [path] if lazily else []}
    assert read == BYTES


@pytest.mark.parametrize("lazily", [False, True])
def test_a_local_file_is_left_to_comfyui(packed, tmp_path, lazily):
    save_file(TENSORS, path := str(tmp_path / "local.safetensors"))
    result, read = read_by_engine(packed, lambda graph: graph.HostLoader(path=path, lazily=lazily))
    assert (result["sums"], read) == (SUMS, 0)


def test_comfyuis_loader_gets_the_network_path_for_a_pickle(packed, volume):
    result, read = read_by_engine(packed, lambda graph: graph.HostLoader(path=f"{volume}/old.ckpt", lazily=False))
    assert result["sums"] == SUMS
    assert BYTES < read < BYTES + 1000


def test_a_remote_file_stays_mapped_where_ram_could_not_hold_it_twice(packed, volume):
    path = f"{volume}/large.safetensors"
    assert not packed.run(lambda graph: graph.IsMapped(path=path, ram=4 * BYTES))
    assert packed.run(lambda graph: graph.IsMapped(path=path, ram=BYTES))


def test_the_launcher_needs_no_pack_and_the_cache_serves_every_format(start, volume, command, tmp_path):
    from support.command import Command

    with start(run=["--enable-gds", "--gds-stats", "--cache", tmp_path]) as server:
        assert server.run(lambda graph: graph.WatchesTheQueue())
        lazy = server.run(lambda graph: graph.HostLoader(path=f"{volume}/lazy.safetensors", lazily=True))
        assert lazy["sums"] == SUMS
        assert lazy["lazy_from"][0].startswith(str(tmp_path))
        assert server.run(lambda graph: graph.HostLoader(path=f"{volume}/old.ckpt", lazily=False))["sums"] == SUMS
        assert server.run(lambda graph: graph.OwnLoader(path=f"{volume}/own.safetensors")) == SUMS
    entries = Command(command, {}).json("cache", "list", "--cache", tmp_path)["entries"]
    assert {entry["source"].rpartition("/")[2] for entry in entries} == {
        "lazy.safetensors",
        "old.ckpt",
        "own.safetensors",
    }


def test_a_version_number_turns_nothing_off(start, checkout, volume, tmp_path):
    main = tmp_path / "main.py"
    main.write_text(
        f"import runpy, sys; sys.path[0] = {str(checkout)!r}\n"
        "import comfyui_version; comfyui_version.__version__ = '7.0.0'\n"
        "runpy.run_module('main', run_name='__main__', alter_sys=True)\n"
    )
    with start(pack=["--stream", "on"], main=main) as server:
        assert read_by_engine(server, lambda graph: graph.OwnLoader(path=f"{volume}/own.safetensors")) == (SUMS, BYTES)
        loader = {"unet_name": "bf16.safetensors", "weight_dtype": "default"}
        assert server.run(lambda graph: graph.Streams(value=graph.UNETLoader(**loader)))
        assert "self-test" not in server.log.read_text()
