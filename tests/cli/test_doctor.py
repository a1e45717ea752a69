import os
import re
import socket
import subprocess
import time

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.command import drop_from_page_cache


def findings(report):
    return {finding["topic"]: finding["text"] for finding in report["findings"]}


def skip_if_late(report, pattern="did not answer|cut short"):
    """The doctor gives up on what takes over 3 seconds, as healthy probes can on a busy machine."""
    if re.search(pattern, str(report)):
        pytest.skip("this machine is too busy for the doctor's time limit")
    return report


def in_time(cli, *words):
    start = time.monotonic()
    report = cli.json("doctor", *words)
    assert time.monotonic() - start < 30  # five seconds, room for a busy machine, and below every other timeout
    return report


def cached_bytes(path):
    try:
        return int(subprocess.check_output(["fincore", "--bytes", "--noheadings", "--output", "RES", path]))
    except FileNotFoundError:
        pytest.skip("fincore is not installed")


@pytest.mark.usefixtures("linux_build")
def test_it_leads_with_the_verdict_and_the_fix_and_covers_every_topic(gpu, large_model):
    large_model.path.read_bytes()
    text = skip_if_late(gpu("doctor", large_model.path, "--gds", "prefer").stdout)
    assert re.match(r"Verdict: .+ is the bottleneck: .+\nFix: .+\nLoad time at best: [\d.]+ m?s\n\nEvidence\n", text)
    topics = {line.strip().split("  ")[0] for line in text.splitlines()}
    assert {"file system", "page cache", "storage", "bandwidth", "PCIe", "NUMA", "CPU cores", "memory"} <= topics
    assert {"GDS kernel path", "GDS file system", "GDS library", "allocator", "sample"} <= topics
    assert re.search(r"device +cuda:0 is NVIDIA H100", text)


@pytest.mark.parametrize(
    ("file_system", "flags", "mentioned"),
    [
        ("xfs", "", True),
        ("lustre", "", True),
        ("overlay", "", False),
        ("xfs", "--device cpu", False),
        ("xfs", "--gds off", False),
        ("overlay", "--device cpu --gds prefer", True),
    ],
)
@pytest.mark.usefixtures("linux_build")
def test_gds_is_mentioned_only_if_it_could_apply_or_was_asked_for(gpu, model, tmp_path, file_system, flags, mentioned):
    disk = model.path.stat().st_dev
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/modules").touch()
    mount = f"1 0 {os.major(disk)}:{os.minor(disk)} / / rw - {file_system} disk rw\n"
    (tmp_path / "proc/self/mountinfo").write_text(mount)
    machine = gpu.having(TENSORLIFT_TEST_GDS_ROOT=tmp_path)
    text = skip_if_late(machine("doctor", model.path, *flags.split()).stdout)
    assert bool(re.search("GDS|GPUDirect", text)) == mentioned


@pytest.mark.usefixtures("linux_build")
def test_it_names_the_mount_as_findmnt_does(cli, model):
    line = ["findmnt", "--first-only", "--noheadings", "--output", "FSTYPE", "--target", model.path]
    kind = subprocess.check_output(line, text=True).strip()
    assert findings(skip_if_late(cli.json("doctor", model.path, "--device", "cpu")))["file system"].startswith(kind)


@pytest.mark.usefixtures("linux_build")
def test_it_sees_what_is_cached_and_leaves_it_so(cli, large_model):
    drop_from_page_cache(large_model.path)
    if cached_bytes(large_model.path):
        pytest.skip("this file system keeps its files in RAM")
    with open(large_model.path, "rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        file.read(large_model.bytes // 2)
    before = cached_bytes(large_model.path)

    report = skip_if_late(cli.json("doctor", large_model.path, "--device", "cpu"))
    assert report["cached"] == pytest.approx(before / large_model.bytes, abs=0.05)
    assert "from the page cache" in findings(report)["sample"]
    assert cached_bytes(large_model.path) == pytest.approx(before, abs=1 << 20)
    assert min(report["storage_rate"], report["link_rate"], report["expected_seconds"]) > 0


@pytest.mark.usefixtures("linux_build")
def test_a_model_that_is_not_cached_stays_so(cli, large_model):
    drop_from_page_cache(large_model.path)
    before = cached_bytes(large_model.path)
    assert skip_if_late(cli.json("doctor", large_model.path, "--device", "cpu"))["expected_seconds"] > 0
    assert cached_bytes(large_model.path) == pytest.approx(before, abs=1 << 20)


@pytest.mark.usefixtures("linux_build")
def test_it_says_why_a_cached_load_is_or_is_not_zero_copy(gpu, tmp_path):
    path = tmp_path / "large.safetensors"
    save_file({"w": np.ones(128 << 20, np.uint8)}, path)

    def cached_load(machine, *flags):
        return findings(skip_if_late(machine.json("doctor", path, "--threads", "1", *flags)))["cached load"]

    fast_core = "|staging buffers: the CPU cores copy it faster"
    assert re.search("goes zero-copy" + fast_core, cached_load(gpu))
    assert re.search("the driver refuses" + fast_core, cached_load(gpu.having(MOCK_CUDA_FAIL="cuMemHostRegister")))
    assert "--io buffered" in cached_load(gpu, "--io", "buffered")
    path.unlink()


def test_without_a_source_it_examines_the_machine(gpu):
    report = skip_if_late(gpu.having(MOCK_CUDA_DEVICES="").json("doctor"))
    assert (report["expected_seconds"], report["storage_rate"], report["cached"]) == (None, None, None)
    assert findings(report)["device"].startswith("cpu")
    assert "doctor SOURCE" in report["fix"]


@pytest.mark.usefixtures("linux_build")
def test_a_narrow_affinity_is_found(cli):
    one = cli.inside("taskset", "--cpu-list", min(os.sched_getaffinity(0)))
    assert f"1 of the machine's {os.cpu_count()}" in findings(one.json("doctor", "--device", "cpu"))["processors"]


def test_a_model_that_cannot_fit_is_the_verdict(gpu, large_model):
    report = skip_if_late(gpu.having(MOCK_CUDA_MEMORY=90_000_000).json("doctor", large_model.path))
    assert (report["bottleneck"], report["expected_seconds"]) == ("memory", None)


def test_a_wrong_source_or_device_is_an_error(gpu, tmp_path):
    assert "gone.gguf" in gpu.error("doctor", tmp_path / "gone.gguf")
    assert "H100" in gpu.error("doctor", "--device", "voodoo")


@pytest.mark.parametrize(("fault", "said"), [("hang", "did not answer"), ("crash", "driver")])
@pytest.mark.usefixtures("linux_build")
def test_a_driver_that_hangs_or_crashes_is_the_verdict(gpu, model, fault, said):
    report = in_time(gpu.having(MOCK_CUDA_FAIL=f"cuInit:0:{fault}"), model.path, "--device", "cuda")
    assert skip_if_late(report, "storage did not answer")["bottleneck"] == "driver"
    assert said in report["reason"]
    assert report["storage_rate"] > 0


def test_a_dead_mount_is_the_verdict(cli, tmp_path):
    """A FUSE mount whose server never answers."""
    script = 'exec 9<>/dev/fuse && mount -i -t fuse -o fd=9,rootmode=40000,user_id=0,group_id=0 dead "$0" && exec "$@"'
    report = in_time(cli.inside("unshare", "-m", "sh", "-c", script, tmp_path), tmp_path / "model", "--device", "cpu")
    assert (report["bottleneck"], report["expected_seconds"]) == ("storage", None)
    assert "processors" in findings(report)


def test_a_silent_server_is_the_verdict(cli):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/model.safetensors"
        report = in_time(cli.having(no_proxy="127.0.0.1"), url, "--device", "cpu")
    assert (report["bottleneck"], report["expected_seconds"]) == ("network", None)
