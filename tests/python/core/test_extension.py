"""The extension's streamer where Python cannot cover for it: signals, and the interpreter's exit."""

import os
import signal
import threading

import numpy as np
import pytest
from support.command import write_hollow
from system.remote.scripted import ScriptedServer

from tensorlift import _native

MIB = 1 << 20


class Allocator:
    def __init__(self):
        self.slots = []

    def allocate(self, size):
        self.slots.append(np.empty(size, np.uint8))
        return self.slots[-1].ctypes.data, 0

    def release(self, address, stream):
        pass


def test_ctrl_c_while_a_block_arrives_leaves_it_unheld(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    engine, main = _native.Engine(), threading.get_ident()
    with ScriptedServer() as server:
        server.files["/model"] = write_hollow(tmp_path / "model", {"unused": 8 * MIB, "w": 100}).read_bytes()
        checkpoint = _native.Checkpoint(engine, f"{server.url}/model".encode(), False)
        streamer = _native.Streamer(engine, engine.open_device("cpu"), MIB, 0, None, Allocator())
        block = streamer.add("model", checkpoint, [("w", [(1, None, 0, 100, 1, 0, 0)], 0, 0)])

        def interrupt_and_serve(request):
            server.script = server.serve
            signal.pthread_kill(main, signal.SIGINT)
            return server.serve(request)

        server.script = interrupt_and_serve
        with pytest.raises(KeyboardInterrupt):
            streamer.acquire(block)
        streamer.remove(block)  # which refuses a block that is held


def test_exit_stops_a_streamer_that_a_daemon_thread_is_inside(python, mock_env, sanitizers, tmp_path):
    if "thread" in sanitizers:
        pytest.skip("the thread sanitizer does not know sem_clockwait, which is behind Python's locks")
    script = """
        import ctypes, os, sys, threading
        from tensorlift import _native

        class Allocator:
            def allocate(self, size):
                memory = (ctypes.c_size_t * 4)()
                library.tl_memory_allocate(ctypes.c_void_p(device), ctypes.c_uint64(size), memory, None)
                return memory[1], 0

            def room(self):
                return 1 << 30

        def use_blocks():
            for step in range(10**9):
                streamer.acquire(step % 8)
                streamer.release(step % 8, 0, False)
                if step > 8 and streamer.describe()["bytes_from_ram"]:
                    steady.set()

        library, engine, steady = ctypes.CDLL(_native.__file__), _native.Engine(), threading.Event()
        device = engine.open_device("cuda")
        streamer = _native.Streamer(engine, device, 3 << 20, 1 << 30, None, Allocator())
        blocks = [(str(i), [(i, None, 0, 1 << 20, 1, 0, 0)], 0, 0) for i in range(8)]
        streamer.add("model", _native.Checkpoint(engine, os.fsencode(sys.argv[1]), False), blocks)
        threading.Thread(target=use_blocks, daemon=True).start()
        steady.wait()
    """
    path, log = write_hollow(tmp_path / "model", dict.fromkeys(range(8), MIB)), tmp_path / "driver.log"
    done = python(script, path, env=mock_env | {"MOCK_CUDA_DELAY": "5000", "MOCK_CUDA_LOG": os.fspath(log)})
    assert done.stderr == ""
    assert {"cuMemHostUnregister", "cuMemFreeHost"} & set(log.read_text().split())  # its pinned copies have gone


def test_exit_waits_for_the_kernels_that_the_driver_is_compiling(python, mock_env, tmp_path):
    script = """
        import ctypes, os, pathlib, sys, time
        import tensorlift

        store = tensorlift.KVStore(sys.argv[1], namespace="test", device="cuda")
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(store))  # as a daemon thread would keep it
        while "cuLinkAddData" not in pathlib.Path(os.environ["MOCK_CUDA_LOG"]).read_text():
            time.sleep(0.001)
    """
    log = tmp_path / "driver.log"
    python(script, tmp_path / "kv", env=mock_env | {"MOCK_CUDA_COMPILE": "300000", "MOCK_CUDA_LOG": os.fspath(log)})
    calls = log.read_text().split()
    assert calls.count("cuLinkCreate") == calls.count("cuLinkDestroy") > 0
