"""Fixtures for the tests of streaming."""

import os

import pytest
import torch
from safetensors.torch import save_model
from support.toy import BUDGET, Model

import tensorlift


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def pair(tmp_path, device):
    def make(build=Model, **options):
        resident, path = build().eval(), tmp_path / f"{len(os.listdir(tmp_path))}.safetensors"
        save_model(resident, path)
        with torch.device("meta"):
            empty = build().eval()
        if "streamer" not in options:
            options = {"device": device, "vram": BUDGET} | options
        return resident.to(device), tensorlift.stream(empty, path, **options)

    return make


@pytest.fixture
def tokens(device):
    return torch.randint(2000, (3, 5), device=device)
