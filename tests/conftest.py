"""What every Python test shares: a clean environment, the build's products, and the meaning of the markers."""

import functools
import gc
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

pytest_plugins = ["support.fixtures"]

ROOT = Path(__file__).resolve().parent.parent
BUILD = Path(os.environ.get("TENSORLIFT_BUILD") or ROOT / "build").resolve()
SANITIZED_PYTHON = os.environ.get("TENSORLIFT_TEST_SANITIZED_PYTHON")
VISIBILITY = (
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "GGML_VK_VISIBLE_DEVICES",
    "SD_VK_DEVICE",
)


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the slow and heavy tests")


def pytest_configure():
    """No test sees the settings or the cloud credentials of whoever runs it, or asks a cloud for some."""
    for name in list(os.environ):
        if name.startswith(("TENSORLIFT_", "AWS_")) and not name.startswith(("TENSORLIFT_BUILD", "TENSORLIFT_TEST")):
            del os.environ[name]
    os.environ["TENSORLIFT_PREFETCH"] = "off"  # it would keep records in the user's cache folder
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        os.environ[name] = os.devnull
    # A shell starts a background job with Ctrl-C ignored, and the tests' children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if SANITIZED_PYTHON:  # its runtime is for Python's children alone, not for servers and shells
        del os.environ["LD_PRELOAD"], os.environ["LSAN_OPTIONS"]
        sys.executable = SANITIZED_PYTHON


def prefer_developer_build():
    """Where -DTENSORLIFT_PYTHON=ON has put the extension beside the sources, they are what is tested."""
    sources = (BUILD if SANITIZED_PYTHON else ROOT) / "python"
    if sys.platform != "win32" and any(sources.glob("tensorlift/_native.*.so")):
        sys.path.insert(0, str(sources))
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(sources), os.environ.get("PYTHONPATH")]))


# Not in pytest_configure: a named folder's conftest.py is read before that, and may import the package.
prefer_developer_build()


@functools.cache
def why_no_gpu():
    try:
        import torch
    except ImportError:
        return "PyTorch is not installed"
    return None if torch.cuda.is_available() else "PyTorch sees no GPU"


@functools.cache
def why_no_hub():
    try:
        import huggingface_hub

        with tempfile.TemporaryDirectory() as empty:
            huggingface_hub.hf_hub_download("openai-community/gpt2", "config.json", cache_dir=empty)
    except Exception as error:
        return f"the hub cannot be reached ({type(error).__name__})"
    return None


def pytest_collection_finish():
    """Otherwise each `gc.collect()` in a test would visit the objects of every imported library."""
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("full") and not item.config.getoption("--full"):
        pytest.skip("slow or heavy: pass --full")
    for marker, why_not in (("gpu", why_no_gpu), ("hub", why_no_hub)):
        if item.get_closest_marker(marker) and why_not():
            pytest.skip(why_not())
    if torch := sys.modules.get("torch"):  # a test's random numbers are the same in every run, and in any order
        torch.default_generator.manual_seed(0)


@pytest.fixture(autouse=True)
def isolated():
    """Each test starts a new engine, which reads the variables that the test sets, and leaves no variable behind."""
    before = dict(os.environ)
    yield
    for name in os.environ.keys() - before.keys():
        if name.startswith(("TENSORLIFT_", "AWS_")):
            del os.environ[name]
    if engine := sys.modules.get("tensorlift._core.engine"):
        engine.reset()


@pytest.fixture(scope="session")
def build():
    """The build folder: TENSORLIFT_BUILD, else build/."""
    return BUILD


@pytest.fixture(scope="session")
def command(build):
    """The path of the built command."""
    path = build / "tensorlift"
    if not path.is_file():
        pytest.skip(f"{path} is not built: run make, or set TENSORLIFT_BUILD")
    return path


@pytest.fixture(scope="session")
def prefix(build, command, tmp_path_factory):
    """A folder that the build was installed in, and that has been moved since."""
    cache = (build / "CMakeCache.txt").read_text() if (build / "CMakeCache.txt").exists() else ""
    if f"CMAKE_CACHEFILE_DIR:INTERNAL={build}\n" not in cache or not shutil.which("cmake"):
        pytest.skip("the build folder was made elsewhere, so CMake cannot install from it")
    folder = tmp_path_factory.mktemp("install")
    subprocess.run(["cmake", "--install", build, "--prefix", folder / "first"], check=True)
    return (folder / "first").rename(folder / "moved")


@pytest.fixture(scope="session")
def portable(build):
    """Whether the build leaves out what only Linux has."""
    cache = build / "CMakeCache.txt"
    return sys.platform != "linux" or (cache.exists() and "TENSORLIFT_PORTABLE:BOOL=ON" in cache.read_text())


@pytest.fixture(scope="session")
def sanitizers(build):
    """Those that the build has, such as "address,undefined"; or ""."""
    cache = build / "CMakeCache.txt"
    found = cache.exists() and re.search("^TENSORLIFT_SANITIZE:STRING=(.*)", cache.read_text(), re.MULTILINE)
    return found[1] if found else ""


@pytest.fixture(scope="session")
def forks():
    if SANITIZED_PYTHON:
        pytest.skip("a sanitizer's own locks may be held in a child that was forked beside other threads")


@pytest.fixture(scope="session")
def linux_build(portable):
    if portable:
        pytest.skip("this build leaves out what only Linux has")


@pytest.fixture
def mock_env(build):
    """The environment of a child process in which the mock drivers take the place of CUDA and HIP."""
    folder = build / "tests" / "standin"
    if not (folder / "libcuda.so.1").exists():
        pytest.skip(f"the mock drivers are not in {folder}: build with -DTENSORLIFT_TESTS=ON")
    environment = {name: value for name, value in os.environ.items() if name not in VISIBILITY}
    environment["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
    return environment


@pytest.fixture(scope="session")
def python():
    """Runs a script in a new interpreter, which must succeed, and returns the finished process."""

    def run(script, *arguments, env=None, timeout=120):
        line = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
        done = subprocess.run(line, env=env, timeout=timeout, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done

    return run


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], scope="session")
def device(request):
    """Each PyTorch device that a test should pass on."""
    return request.param
