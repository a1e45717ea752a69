"""Real vLLM engines on the CPU, with tiny random models."""

import contextlib
import functools
import os
import signal
import subprocess
from multiprocessing.connection import Client
from pathlib import Path

import pytest
import torch
from support import vllm
from support.command import wait_for

OPTIONS = {
    "dtype": "float32",
    "block_size": 32,
    "max_model_len": 1024,
    "max_num_batched_tokens": 200,  # so that steps and chunks end at different places
    "max_num_seqs": 8,
    "num_gpu_blocks_override": 40,
    "kv_cache_memory_bytes": 64 << 20,
    "enforce_eager": True,
    "skip_tokenizer_init": True,
    "disable_log_stats": False,
}
TINY = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "initializer_range": 0.1,  # so that what is generated depends on the whole prompt
}


class Remote:
    """An `Engine` of engines.py."""

    def __init__(self, address):
        self._connection = Client(address)

    def __getattr__(self, name):
        def call(*args, **kwargs):
            self._connection.send((name, args, kwargs))
            assert self._connection.poll(600), f"vLLM does not return from {name}"
            result, failure = self._connection.recv()
            if failure:
                raise RuntimeError(failure)
            return result

        return call

    def close(self):
        with self._connection, contextlib.suppress(EOFError, OSError):
            self._connection.send(None)
            assert self._connection.poll(120), "vLLM does not shut down"


@contextlib.contextmanager
def serving(build, folder, runner, newest):
    cache = build / ("vllm-newest-cache" if newest else "vllm-cache")
    environment = vllm.environment(folder) | {"VLLM_CACHE_ROOT": str(cache), "OMP_NUM_THREADS": "1"}
    environment["TORCH_COMPILE_DISABLE"] = "1"  # the sampler would spend a minute on it
    environment |= {"VLLM_USE_V2_MODEL_RUNNER": "1", "TRITON_INTERPRET": "1"} if runner == 2 else {}
    del environment["VLLM_CPU_KVCACHE_SPACE"]
    line = [vllm.python(build, newest), "-u", Path(__file__).with_name("engines.py"), folder / "socket"]
    with (
        (folder / "log").open("ab") as log,
        subprocess.Popen(line, env=environment, stdout=log, stderr=log, start_new_session=True) as process,
    ):
        try:
            wait_for(lambda: (folder / "socket").exists() or process.poll() is not None, 600)
            assert process.poll() is None, (folder / "log").read_text()
            yield folder
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture(scope="session")
def server(build, tmp_path_factory):
    """The folder of a vLLM's socket and its log. The newest has only runner 2, the one that GPUs use."""
    with contextlib.ExitStack() as stack:
        yield functools.cache(
            lambda runner, newest: stack.enter_context(serving(build, tmp_path_factory.mktemp("vllm"), runner, newest))
        )


@pytest.fixture
def logged(server):
    """What vLLM has logged since the test began."""
    log = server(1, False) / "log"
    start = log.stat().st_size
    return lambda: log.read_bytes()[start:].decode()


@pytest.fixture(scope="session")
def unstarted(server):
    return lambda runner=1, newest=False: contextlib.closing(
        Remote(str(server(2 if newest else runner, newest) / "socket"))
    )


@pytest.fixture(scope="session")
def start(unstarted):
    """Opens an engine, which has the connector if it gets a folder."""

    @contextlib.contextmanager
    def started(model, folder=None, settings=(), environment=(), transfer=(), runner=1, newest=False, **options):
        # Lookups get long enough for the slowest machine, so that hits are certain.
        settings = folder and {"folders": str(folder), "chunk_tokens": 64, "lookup_timeout": 60, **dict(settings)}
        with unstarted(runner, newest) as engine:
            engine.start(str(model), settings, dict(environment), dict(transfer), **OPTIONS | options)
            yield engine

    return started


@pytest.fixture(scope="session")
def make_model(tmp_path_factory):
    import transformers

    def make(kind, folder=None, seed=0, **config):
        folder = folder or tmp_path_factory.mktemp(kind)
        torch.manual_seed(seed)
        config = transformers.AutoConfig.for_model(kind, **TINY | config)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        return folder

    return make


@pytest.fixture(scope="session")
def llama(make_model):
    return make_model("llama")


@pytest.fixture(scope="session")
def plain(start, llama):
    """Answers without the connector."""
    with start(llama, enable_prefix_caching=False, num_gpu_blocks_override=200) as engine:
        yield lambda prompt, count=8: engine.generate([prompt], count)[0]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module", params=[False, True], ids=["in turn", "overlapping steps"])
def engine(request, start, llama, folder):
    with start(llama, folder, async_scheduling=request.param) as engine:
        yield engine
