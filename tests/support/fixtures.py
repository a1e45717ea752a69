"""Fixtures for the tests of the Python package."""

import contextlib
import itertools

import pytest

with contextlib.suppress(ImportError):  # the wheels' test environments lack it, and run no test that needs it
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    settings.load_profile("seeded")


@pytest.fixture
def write(tmp_path):
    """Writes PyTorch tensors with the safetensors package, and returns the new file's path."""
    from safetensors.torch import save_file
    from support.tensors import copies

    numbers = itertools.count()

    def write_file(tensors, metadata=None):
        path = tmp_path / f"{next(numbers)}.safetensors"
        save_file(copies(tensors), path, metadata)
        return path

    return write_file


@pytest.fixture
def through_host(monkeypatch):
    """Treats every PyTorch device as MPS and XPU are treated: as one that the engine cannot reach."""
    from tensorlift._core import torch_framework as _torch

    monkeypatch.setattr(_torch, "APIS", {})
    monkeypatch.setattr(_torch, "_PLAIN_DTYPES", {})
