import os
import re
import subprocess
from pathlib import Path

import pytest
from support.command import Model, noise

DEMO = Path(__file__).resolve().parents[3] / "tools" / "demo"


def demo(build, source, scratch):
    scratch.mkdir()
    variables = os.environ | {"TMPDIR": str(scratch)}
    text = subprocess.run([DEMO, build, source], check=True, capture_output=True, text=True, env=variables).stdout
    assert not list(scratch.iterdir())
    return text


def test_the_demo_times_both_loads_and_compresses_the_model(build, command, tmp_path):
    model = Model(tmp_path / "model.safetensors", {"w": noise(1000, 1000)})
    text = demo(build, model.path, tmp_path / "scratch")
    assert "weights take 4.00 MB" in text
    assert re.search(r"from the page cache +\d+ ms +\d+ ms", text)
    subprocess.run([command, "convert", model.path, tmp_path / "model.tlpack"], check=True, capture_output=True)
    assert re.search(rf"as published +4.00 MB +{(tmp_path / 'model.tlpack').stat().st_size / 1e6:.2f} MB", text)
    assert re.search(r"BF16 +2.00 MB", text)


@pytest.mark.full  # it writes a gigabyte
def test_without_the_model_the_demo_loads_one_that_it_writes(build, tmp_path):
    text = demo(build, tmp_path / "unreachable", tmp_path / "scratch")
    assert "a checkpoint of random bytes" in text
    assert text.count("This machine's peak bandwidth") == 1
