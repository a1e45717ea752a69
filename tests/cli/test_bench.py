import re

import pytest
from support.command import drop_from_page_cache, write_hollow


def test_each_load_is_compared_with_the_peak_that_applies(gpu, large_model):
    drop_from_page_cache(large_model.path)
    report = gpu.json("bench", large_model.path, "--rounds", "2")
    first, second = report["loads"]
    assert (report["device"], report["bytes"]) == ("cuda:0", large_model.bytes)
    if second["cached"] < 1:
        pytest.skip("the kernel has evicted some of the model from the page cache")
    assert second["limit"] == "link"
    assert second["rate"] == pytest.approx(large_model.bytes / second["seconds"])
    assert second["share"] == pytest.approx(second["rate"] / report["link_rate"])
    assert first["share"] >= first["rate"] / report["link_rate"]
    assert report["storage_rate"] > 0


@pytest.mark.usefixtures("linux_build")
def test_a_direct_load_is_compared_with_the_storage_even_if_it_is_cached(cli, model):
    report = cli.having(TENSORLIFT_IO="direct").json("bench", model.path, "--device", "cpu", "--rounds", "2")
    _, load = report["loads"]
    peaks = [report[f"{name}_rate"] for name in ("link", "storage", "freed_memory")]
    assert load["share"] == pytest.approx(load["rate"] / min(peaks))


def test_without_a_source_it_writes_one_and_leaves_nothing(cli, tmp_path):
    text = cli.having(TMPDIR=tmp_path)("bench", "--device", "cpu", "--size", "32MB").stdout
    assert "32.0 MB, onto cpu" in text
    assert re.search(r"memory +[\d.]+ [MG]B/s.*\n +storage +[\d.]+ [kMG]B/s", text)
    assert len(re.findall(r"load \d +[\d.]+ [kMG]B/s +\d+% of the ((new |freed )?memory|storage) peak", text)) == 3
    assert list(tmp_path.iterdir()) == []


def test_a_load_to_the_cpu_is_held_against_copies_into_an_allocation(gpu, model):
    report = gpu.having(TENSORLIFT_IO="buffered").json("bench", model.path, "--device", "cpu", "--rounds", "2")
    first, second = (load["rate"] / load["share"] / 1.001 for load in report["loads"])
    assert first <= max(report["new_memory_rate"], report["freed_memory_rate"])
    assert second <= report["freed_memory_rate"]
    assert gpu.json("bench", model.path, "--rounds", "1")["new_memory_rate"] is None


def test_a_folder_that_cannot_take_the_checkpoint_names_the_fix(cli, tmp_path):
    assert "TMPDIR" in cli.having(TMPDIR=tmp_path / "gone").error("bench", "--device", "cpu")


def test_a_checkpoint_without_bytes_is_refused(cli, tmp_path):
    assert "no bytes" in cli.error("bench", write_hollow(tmp_path / "none.safetensors", {}), "--device", "cpu")
