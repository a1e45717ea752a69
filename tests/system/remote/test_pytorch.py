"""PyTorch checkpoints from servers and volumes: the right bytes, in few round trips."""

import io
import json
import zipfile

import pytest
from system.remote.models import MIB, digest
from system.remote.test_cache import cache_command
from system.remote.test_hash_checks import HashingHub, damaged
from system.remote.test_s3 import KEYS, Bucket

torch = pytest.importorskip("torch")

TENSORS = {f"t{i}": torch.arange(i, i + 5000, dtype=torch.int32) for i in range(300)}
TENSORS["transposed"] = torch.arange(MIB, dtype=torch.int32).view(512, -1).t()
TENSORS["tied"] = TENSORS["t7"]
DIGESTS = {name: digest(tensor.contiguous().numpy()) for name, tensor in TENSORS.items()}
forms = pytest.mark.parametrize("form", ["zip", "legacy", "rezipped"])


def saved(form, tensors=TENSORS):
    first, second = io.BytesIO(), io.BytesIO()
    torch.save(tensors, first, _use_new_zipfile_serialization=form != "legacy")
    if form != "rezipped":
        return first.getvalue()
    with zipfile.ZipFile(first) as old, zipfile.ZipFile(second, "w") as new:
        for name in old.namelist():
            with new.open(name, "w", force_zip64=True) as member:  # a field that only its local header shows
                member.write(old.read(name))
    return second.getvalue()


@pytest.mark.parametrize("form", ["zip", "legacy"])
def test_opening_takes_no_request_for_each_tensor(user, server, form):
    server.files = {"/m.ckpt": saved(form)}
    user.loads({"t7": DIGESTS["t7"]}, f"{server.url}/m.ckpt", "--only", "t7")
    assert len(server.requests) <= 5


@forms
@pytest.mark.parametrize("ranges", [True, False])
def test_a_web_server_serves_each_form(user, server, form, ranges):
    server.files = {"/m/pytorch_model.bin": saved(form)}
    server.script = lambda request: server.serve(request, ranges=ranges)
    user.loads(DIGESTS, f"{server.url}/m/")


def test_s3_serves_shards(user, server):
    owners = {name: f"pytorch_model-0000{1 + i % 2}-of-00002.bin" for i, name in enumerate(TENSORS)}
    files = {file: saved("zip", {n: t for n, t in TENSORS.items() if owners[n] == file}) for file in {*owners.values()}}
    files |= {"pytorch_model.bin.index.json": json.dumps({"weight_map": owners}).encode(), "training_args.bin": b"x"}
    Bucket(server, {f"m/{name}": content for name, content in files.items()})
    user.loads(DIGESTS, "s3://bucket/m", AWS_ENDPOINT_URL=server.url, **KEYS)


@forms
def test_the_hubs_hash_is_checked_and_its_cache_filled(user, server, other, form):
    user.variables["HF_ENDPOINT"] = server.url
    content = saved(form)
    hub = HashingHub(server, other, {"pytorch_model.bin": content})
    assert not user.loads(DIGESTS, "hf://org/repo")["warnings"]
    (copy,) = (user.home / ".cache/huggingface/hub").rglob("pytorch_model.bin")
    assert copy.read_bytes() == content
    user.remove_hub_cache()
    hub.files["pytorch_model.bin"] = damaged(content, 8 * MIB)
    assert "SHA-256" in user.fails("hf://org/repo")


@forms
def test_a_volume_serves_each_form_and_fills_the_cache(user, volume, export, tmp_path, form):
    (export / "m.pth").write_bytes(saved(form))
    path = volume("1", "1000", "1000") / "m.pth"
    user.loads(DIGESTS, path)
    user.variables["TENSORLIFT_CACHE"] = tmp_path / "cache"
    user.loads(DIGESTS, path)
    cache_command(user, "add", path)
    user.loads(DIGESTS, path)
