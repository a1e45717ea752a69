"""The installed wheel and its command, in a Python for Windows. `make test-windows-wheel` runs these under Wine."""

import ctypes
import functools
import hashlib
import http.server
import json
import os
import re
import shutil
import socket
import struct
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="`make test-windows-wheel` runs it under Wine")

TENSORS = {"wéight": np.random.default_rng(0).standard_normal((1500, 1001), np.float32), "b": np.ones(7, np.float32)}
SCRIPT = Path(sys.prefix, "Scripts", "tensorlift.exe")


@pytest.fixture
def tensorlift():
    import tensorlift

    return tensorlift


@pytest.fixture
def path(tmp_path):
    """Written by the specification, since the safetensors package needs a newer Windows than Wine 8 is."""
    header, end = {}, 0
    for name, array in TENSORS.items():
        header[name] = {"dtype": "F32", "shape": array.shape, "data_offsets": [end, end + array.nbytes]}
        end += array.nbytes
    text = json.dumps(header).encode()
    path = tmp_path / "模型 😀" / "model.safetensors"
    path.parent.mkdir()
    path.write_bytes(struct.pack("<Q", len(text)) + text + b"".join(array.tobytes() for array in TENSORS.values()))
    return path


@pytest.fixture
def cuda(monkeypatch):
    """The mock nvcuda.dll, for the programs that a test starts."""
    monkeypatch.setenv("PATH", os.path.abspath(os.environ["TENSORLIFT_BUILD"] + "/tests/standin"), prepend=os.pathsep)


def run(*words, status=0, program=(SCRIPT,)):
    done = subprocess.run([*program, *map(str, words)], stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8")
    assert done.returncode == status, done.stderr
    return done


def report(*words):
    return json.loads(run(*words, "--json").stdout)


def load(*words):
    import xxhash

    found = report("load", *words, "--digest")
    wanted = {name: xxhash.xxh3_64_hexdigest(array.tobytes()) for name, array in TENSORS.items()}
    assert {tensor["name"]: tensor["xxh3"] for tensor in found["tensors"]} == wanted
    return found


def assert_same(tensors):
    np.testing.assert_equal(dict(tensors), TENSORS)


def test_it_needs_no_dll_but_those_of_windows_and_python(tensorlift):
    package = Path(tensorlift.__file__).parent
    named = set()
    for file in ("_native.pyd", "tensorlift.dll", "bin/tensorlift.exe"):
        named |= set(re.findall(rb"\0(lib[\w+-]+|python\d+)\.dll\0", (package / file).read_bytes()))
    assert {name for name in named if b"curl" not in name} == {b"python3"}


def test_the_dll_exports_the_public_functions_alone(tensorlift):
    dll = ctypes.CDLL(str(Path(tensorlift.__file__).with_name("tensorlift.dll")))
    headers = "".join(header.read_text() for header in Path(__file__).parents[3].glob("include/tensorlift/*.h"))
    public = re.findall(r"^TL_API [^(]*\b(tl_\w+)\(", headers, re.MULTILINE)
    assert len(public) > 50
    assert [name for name in public if not hasattr(dll, name)] == []
    assert not any(hasattr(dll, name) for name in ("os_now", "json_loads", "XXH3_64bits"))


def test_python_loads_and_saves_under_any_name(tensorlift, path):
    assert_same(tensorlift.load(path.parent, framework="np"))
    deep = Path("\\\\?\\" + str(path.parent), "d" * 200, "e" * 200)
    deep.mkdir(parents=True)
    tensorlift.save(TENSORS, str(deep)[4:] + "\\model.safetensors", shard_size="1MB")
    assert_same(tensorlift.load(deep, framework="np"))
    with pytest.raises(FileNotFoundError, match="模型"):
        tensorlift.load(path.with_name("absent.safetensors"), framework="np")


def test_python_saves_over_a_file_that_it_has_open(tensorlift, path):
    from tensorlift.safetensors import safe_open

    with safe_open(path, "np") as old:
        tensorlift.save({"b": np.zeros(2)}, path)
        assert old.get_tensor("b").tolist() == [1] * 7
    assert tensorlift.load(path, framework="np")["b"].tolist() == [0, 0]


@pytest.mark.parametrize("root", [None, "\\\\server\\models"])
def test_another_process_gets_what_a_kv_store_was_given(tensorlift, tmp_path, root):
    folder = Path(root, tmp_path.parent.name, "缓存") if root else tmp_path / "缓存"
    blocks = [[np.full((16, 1000), 10 * block + layer, np.float16) for layer in range(3)] for block in range(2)]
    with tensorlift.KVStore(folder, namespace="model") as store:
        assert store.put([b"a", b"b"], blocks).wait() == [True, True]
        assert store.lookup([b"a", b"b", b"c"]) == [True, True, False]
    script = """if True:
        import sys, numpy, tensorlift
        blocks = [[numpy.zeros((16, 1000), "f2") for _ in range(3)] for _ in range(2)]
        with tensorlift.KVStore(sys.argv[1], namespace="model") as store:
            assert store.get([b"a", b"b"], blocks).wait() == [True, True]
        print([numpy.unique(layer).item() for block in blocks for layer in block])
    """
    assert json.loads(run("-c", script, folder, program=[sys.executable]).stdout) == [0, 1, 2, 10, 11, 12]
    run("kv", "verify", folder)
    if root:
        shutil.rmtree(folder.parent)


def test_a_compressed_checkpoint_loads_on_both_devices_and_restores(path, cuda, monkeypatch):
    packed, restored = path.with_name("压缩.tlpack"), path.with_name("restored.safetensors")
    run("convert", path, packed)
    assert packed.stat().st_size < path.stat().st_size
    load(packed, "--device", "cpu")
    monkeypatch.setenv("MOCK_CUDA_LOG", str(path.parents[1] / "calls"))
    load(packed, "--device", "cuda")
    assert "cuLaunchKernel" in (path.parents[1] / "calls").read_text()
    run("convert", packed, restored)
    assert restored.read_bytes() == path.read_bytes()


@pytest.mark.parametrize("exists", [False, True])
def test_a_folder_converts_with_its_names_and_companions(tensorlift, path, tmp_path, exists):
    weights = path.rename(path.with_name("diffusion_pytorch_model.safetensors"))
    path.with_name("config.json").write_bytes(b"{}\n")
    out = tmp_path / "结果"
    if exists:
        out.mkdir()
    tensorlift.convert(path.parent, f"{out}\\", compress=True)
    assert sorted(os.listdir(out)) == ["config.json", "diffusion_pytorch_model.tlpack"]
    assert (out / "config.json").read_bytes() == b"{}\n"
    assert_same(tensorlift.load(out, framework="np"))

    tensorlift.convert(weights, tmp_path / "alone", dtype="float16")
    assert os.listdir(tmp_path / "alone") == [weights.name]
    assert {each.name for each in tmp_path.iterdir()} == {path.parent.name, out.name, "alone"}


def test_a_conversion_that_fails_leaves_nothing(tensorlift, path, tmp_path):
    def give_up(done, total):
        raise ZeroDivisionError

    path.with_name("config.json").write_bytes(b"{}")
    with pytest.raises(ZeroDivisionError):
        tensorlift.convert(path.parent, tmp_path / "out", compress=True, progress=give_up)
    assert list(tmp_path.iterdir()) == [path.parent]


def test_verify_compares_with_the_hub_s_record(tensorlift, path):
    record = path.parent / ".cache/huggingface/download/model.safetensors.metadata"
    record.parent.mkdir(parents=True)
    record.write_text(f"{'0' * 40}\n{hashlib.sha256(path.read_bytes()).hexdigest()}\n1.0\n")
    assert "SHA-256" in tensorlift.verify(path.parent)["files"][0]["checks"][0]
    path.write_bytes(path.read_bytes()[:-4] + bytes(4))
    with pytest.raises(tensorlift.Error, match="SHA-256"):
        tensorlift.verify(path.parent)


def test_the_command_takes_and_prints_unicode(path):
    load(path, "--device", "cpu")
    assert "wéight" in run("inspect", path, program=[sys.executable, "-m", "tensorlift"]).stdout
    assert "模型 😀" in run("inspect", path.with_name("absent"), status=1).stderr


def test_gds_is_not_on_this_system_and_the_pinned_path_takes_over(path, cuda, monkeypatch):
    assert "not on this system" in run("load", path, "--device", "cuda", "--io", "gds", status=1).stderr
    monkeypatch.setenv("TENSORLIFT_GDS", "prefer")
    found = load(path, "--device", "cuda")
    assert (found["paths"][0]["io"], found["warnings"]) == ("buffered", [])
    assert "not on this system" in found["paths"][0]["reason"]


def test_a_driver_that_crashes_is_a_warning(cuda, monkeypatch):
    assert "cuda:0" in report("devices")["devices"][0]["as"]
    monkeypatch.setenv("MOCK_CUDA_FAIL", "cuInit:1:crash")
    assert "the cuda driver crashed" in run("devices").stderr


def test_choosing_the_allocator_leaves_the_driver_unstarted(cuda):
    script = """if True:
        import ctypes, os, tensorlift
        tensorlift.configure_allocator()
        print(os.environ["PYTORCH_CUDA_ALLOC_CONF"], ctypes.windll.kernel32.GetModuleHandleW("nvcuda.dll"))
    """
    assert run("-c", script, program=[sys.executable]).stdout.split() == ["backend:cudaMallocAsync", "0"]


def test_run_hands_over_words_variables_and_the_status(cuda, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "C:\\模型")
    words = ["two words", "", 'say "it"', "C:\\a b\\", "a&b", "😀"]
    script = """if True:
        import json, os, sys
        print(json.dumps([sys.argv[1:], dict(os.environ), "tensorlift" in sys.modules]))
        sys.exit(7)
    """
    done = run("run", "--device", "h100", "--", sys.executable, "-c", script, *words, status=7)
    given, variables, patched = json.loads(done.stdout)
    assert (given, patched) == (words, True)
    assert variables["CUDA_VISIBLE_DEVICES"].startswith("GPU-")
    assert variables["PYTHONPATH"].endswith("_autopatch;C:\\模型")
    assert "cannot run" in run("run", "--", "no-such-program", status=127).stderr


def test_the_doctor_and_the_benchmark_run(path, cuda, tmp_path, monkeypatch):
    assert "not on this system" in run("doctor", path, "--gds", "prefer").stdout
    monkeypatch.setenv("TMPDIR", str(path.parent))
    run("bench", "--device", "cpu", "--size", "16MiB")
    assert list(path.parent.iterdir()) == [path]


def test_a_share_is_cached_under_a_unicode_variable(path, tmp_path, monkeypatch):
    shared = shutil.copy(path, f"\\\\server\\models\\{os.getpid()}.safetensors")
    monkeypatch.setenv("TENSORLIFT_CACHE", str(tmp_path / "缓存"))
    run("cache", "add", shared)
    assert [each["io"] for each in load(shared, "--device", "cpu")["paths"]] == ["cache"]
    run("cache", "remove", shared)
    os.remove(shared)
    assert [each for each in (tmp_path / "缓存" / "v1").iterdir() if each.is_dir()] == []


@pytest.fixture
def libcurl(monkeypatch):
    folder = Path(sys.prefix, "Library", "bin")
    if not (folder / "libcurl.dll").exists():
        pytest.skip("this Python has no libcurl from conda-forge")
    monkeypatch.setenv("PATH", f"{folder};{sys.prefix}")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


def test_an_address_loads_with_libcurl_on_the_path_and_says_so_without(path, libcurl, monkeypatch):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=path.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/model.safetensors"
        load(address, "--device", "cpu")
        monkeypatch.setenv("PATH", "")
        assert "curl for Windows" in run("inspect", address, status=1).stderr
        server.shutdown()


def test_ctrl_c_stops_a_load_that_waits(libcurl):
    """Ctrl-C goes to all of a console, so the command gets one of its own, with a Python that presses the keys."""
    script = """if True:
        import ctypes, signal, subprocess, sys
        signal.signal(signal.SIGINT, lambda *_: None)
        command = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL, stderr=sys.stderr)
        sys.stdin.read()
        assert ctypes.windll.kernel32.GenerateConsoleCtrlEvent(0, 0)
        print(hex(command.wait(60)))
    """
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"http://127.0.0.1:{silent.getsockname()[1]}/model.safetensors"
        line = [sys.executable, "-c", script, sys.executable, "-m", "tensorlift", "load", address, "--device", "cpu"]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        presser = subprocess.Popen(line, creationflags=subprocess.CREATE_NO_WINDOW, text=True, **pipes)
        silent.settimeout(120)
        with silent.accept()[0]:
            assert presser.communicate(timeout=120) == ("0xc000013a\n", "error: interrupted\n")
