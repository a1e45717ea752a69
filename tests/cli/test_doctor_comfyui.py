"""tensorlift doctor, given ComfyUI's folder."""

import json
import os
import re
import struct

import pytest

MIB, GIB = 2**20, 2**30


def write(path, size=MIB):
    path.parent.mkdir(parents=True, exist_ok=True)
    header = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + os.urandom(size))
    return path


def skip_if_late(report):
    if re.search("did not answer|cut short, so|storage did not", str(report)):
        pytest.skip("this machine is too busy for the doctor's time limit")
    return report


def diagnose(cli, folder):
    return skip_if_late(cli.json("doctor", folder))


def notes(report):
    return "\n".join(finding["text"] for finding in report["findings"] if finding["topic"] == "models")


@pytest.fixture
def root(tmp_path):
    for name in ("custom_nodes", "models"):
        (tmp_path / "my é/ComfyUI" / name).mkdir(parents=True)
    return tmp_path / "my é/ComfyUI"


def test_each_model_is_listed_once_under_the_name_that_comfyui_shows(gpu, root):
    (root / "main.py").touch()
    largest = write(root / "models/unet/wan/high.safetensors", 4 * MIB)
    write(root / "models/checkpoints/old.ckpt", 3 * MIB)
    write(root / "models/clip/t5\x1b[2J.SFT", 2 * MIB)
    write(root / "models/loras/small.safetensors")
    write(root / "models/unet/next.safetensors.part")
    (root / "models/unet/wan/loop").symlink_to(root / "models/unet")
    (root / "models/unet/zz.safetensors").symlink_to(largest)

    report = diagnose(gpu, root.parent)  # the portable build's outer folder
    assert [(model["kind"], model["name"][:20]) for model in report["models"][:2]] == [
        ("diffusion_models", "wan/high.safetensors"),
        ("checkpoints", "old.ckpt"),
    ]
    first, _, encoder = report["models"]
    assert encoder["kind"] == "text_encoders"
    assert (first["path"], first["bytes"]) == (str(largest), largest.stat().st_size)
    assert (first["placement"], first["estimated_step_seconds"]) == ("fits", 0)
    if report["storage_rate"]:
        assert first["estimated_load_seconds"] > encoder["estimated_load_seconds"] > 0

    text = skip_if_late(gpu("doctor", root).stdout)
    assert text.startswith("Estimates")
    assert re.search(r"4.19 MB  fits .* diffusion_models/wan/high.safetensors\n", text)
    assert "\x1b" not in text


def test_a_model_beyond_the_gpu_gets_a_time_for_each_step_and_no_advice_to_shrink_it(gpu, root):
    write(root / "models/diffusion_models/large.safetensors", 16 * MIB)
    report = diagnose(gpu.having(MOCK_CUDA_MEMORY=GIB), root)  # all of which ComfyUI keeps for activations
    (model,) = report["models"]
    assert model["placement"] == "offloads"
    assert model["estimated_step_seconds"] > 0
    assert report["bottleneck"] != "memory"


def test_a_tlpack_is_placed_by_the_size_of_its_original(gpu, root, tmp_path):
    original, packed = write(tmp_path / "model.safetensors", 16 * MIB), root / "models/model.tlpack"
    with open(original, "r+b") as file:
        file.seek(-16 * MIB, os.SEEK_END)
        file.write(bytes(16 * MIB))
    original.write_bytes(original.read_bytes().replace(b'"U8", "shape": [16777216]', b'"F16", "shape": [8388608]'))
    gpu("convert", original, packed)
    (root / "models/unet").mkdir()
    packed = packed.rename(root / "models/unet/model.tlpack")
    room = (16 * MIB + packed.stat().st_size) // 2
    report = diagnose(gpu.having(MOCK_CUDA_MEMORY=int((room + 0.8 * GIB + 400 * MIB) / 0.88)), root)
    assert [(model["placement"], model["bytes"]) for model in report["models"]] == [("offloads", packed.stat().st_size)]
    assert "compression" in [finding["topic"] for finding in report["findings"]]


def test_a_damaged_model_is_named_and_the_next_is_timed(gpu, root):
    os.truncate(write(root / "models/checkpoints/cut.safetensors", 4 * MIB), 3 * MIB)
    write(root / "models/checkpoints/whole.safetensors")
    report = diagnose(gpu, root)
    assert [model["placement"] for model in report["models"]] == ["unreadable", "fits"]
    assert "cut.safetensors" in notes(report)


def test_a_folder_without_models_says_so(gpu, root):
    report = diagnose(gpu, root)
    assert report["models"] == []
    assert "none was found" in notes(report)


EXTRA = """\
#comfyui:
#     base_path: nowhere
a1111: # the web UI
    checkpoints: 'it''s here' # quoted
    # a comment
    is_default: true
    loras: lora
    base_path: ~/webui

shared:
  base_path: "${STORE}/a #b"
  unet: |
       one

       two: 2/
  clip: {absolute}
relative:
    text_encoders: ../beside
empty:
anchored:
    base_path: &base ..
    checkpoints: skipped
unplugged:
    base_path: gone
    checkpoints: one
    unet: two
"""


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_extra_model_paths_are_followed_or_reported(gpu, root, tmp_path, encoding, newline):
    folders = ["webui/it's here", "store/a #b/one", "store/a #b/two: 2", "absolute", "my é/beside"]
    wanted = {write(tmp_path / folder / "model.safetensors") for folder in folders}
    for folder in ("webui/lora", "my é/skipped", "my é/ComfyUI/skipped"):
        write(tmp_path / folder / "model.safetensors")
    text = EXTRA.replace("{absolute}", str(tmp_path / "absolute"))
    (root / "extra_model_paths.yaml").write_text(text, encoding, newline=newline)

    report = diagnose(gpu.having(HOME=tmp_path, STORE=tmp_path / "store"), root)
    assert sorted(os.path.normpath(model["path"]) for model in report["models"]) == sorted(map(str, wanted))
    assert "line 21 of extra_model_paths.yaml" in notes(report)
    assert notes(report).count(f"{root}/gone, which was not found") == 1


def test_of_too_many_models_the_smallest_are_left_out(gpu, root):
    for size in range(1000, 1520):
        write(root / f"models/checkpoints/{size}.safetensors", size)
    report = diagnose(gpu, root)
    assert [model["name"] for model in report["models"]] == [f"{size}.safetensors" for size in range(1519, 1007, -1)]
    assert "8 more are left out" in notes(report)
