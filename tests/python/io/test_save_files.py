"""What `save` puts on disk, as other programs see it."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from support.command import wait_for

import tensorlift

SAVE_ID = "tensorlift.save_id"

texts = st.text(
    st.characters(min_codepoint=1, exclude_categories=["Cs"]) | st.sampled_from('\x1f\x7f\\"\t/'), max_size=6
)
arrays = st.builds(np.ones, st.lists(st.integers(0, 3), max_size=3), st.sampled_from(list("?bBhHiIlLefdF")))


def parts(content):
    """The header and the rest. The package writes metadata keys in no fixed order."""
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), content[end:]


@settings(max_examples=60, deadline=None)
@given(st.dictionaries(texts, arrays, min_size=1, max_size=8), st.none() | st.dictionaries(texts, texts, max_size=1))
def test_any_names_and_types_give_the_packages_bytes(tmp_path_factory, tensors, metadata):
    path = tmp_path_factory.getbasetemp() / "any.safetensors"
    tensorlift.save(tensors, path, metadata)
    assert path.read_bytes() == safetensors.numpy.save(tensors, metadata)


def test_each_shard_is_the_packages_file_of_its_tensors(tmp_path):
    tensors = {f"t{i}": np.full(100 - i, i, "i4" if i % 2 else "u1") for i in range(12)}
    tensorlift.save(tensors, tmp_path / "model.safetensors", {"format": "pt"}, shard_size=1000)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(array.nbytes for array in tensors.values())
    assert index["weight_map"].keys() == tensors.keys()
    for shard in set(index["weight_map"].values()):
        own = {name: tensors[name] for name, owner in index["weight_map"].items() if owner == shard}
        table = {"format": "pt", SAVE_ID: index["metadata"][SAVE_ID]}
        assert parts((tmp_path / shard).read_bytes()) == parts(safetensors.numpy.save(own, table))


def test_each_sharded_save_has_an_id_of_its_own(tmp_path):
    tensors, path, ids = dict.fromkeys("ab", np.ones(9)), tmp_path / "model.safetensors", set()
    for metadata, kept in [({SAVE_ID: "0" * 32, "step": "9"}, {"step": "9"}), ({}, {}), (None, {"format": "pt"})]:
        tensorlift.save(tensors, path, metadata, shard_size=1)
        save_id = json.loads(path.with_name("model.safetensors.index.json").read_text())["metadata"][SAVE_ID]
        assert re.fullmatch("[0-9a-f]{32}", save_id)
        assert save_id not in {*ids, "0" * 32}
        ids.add(save_id)
        tables = [parts(shard.read_bytes())[0]["__metadata__"] for shard in tmp_path.glob("*.safetensors")]
        assert tables == [kept | {SAVE_ID: save_id}] * 2
    tensorlift.save(tensors, path, shard_size="1GB")
    assert path.read_bytes() == safetensors.numpy.save(tensors)


def test_hundreds_of_shards_need_few_descriptors(tmp_path, python):
    script = """
        import resource, sys, numpy, tensorlift
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        for step in (1, 2):
            grids = [numpy.arange(4096, dtype="i4").reshape(64, 64) + i * step for i in range(600)]
            tensors = {f"t{i}": grid.T if i % 2 else grid for i, grid in enumerate(grids)}
            tensorlift.save(tensors, sys.argv[1], shard_size=2 * grids[0].nbytes)
    """
    python(script, tmp_path / "model.safetensors")
    shards = list(tmp_path.glob("model-*-of-00300.safetensors"))
    assert (len(shards), len(list(tmp_path.iterdir()))) == (300, 301)
    found = {name: array for shard in shards for name, array in safetensors.numpy.load_file(shard).items()}
    for i in range(600):
        grid = np.arange(4096).reshape(64, 64) + 2 * i
        np.testing.assert_array_equal(found[f"t{i}"], grid.T if i % 2 else grid)


def test_closed_temp_files_outlive_another_save_and_go_after_a_kill(tmp_path, python):
    script = """
        import os, resource, sys, numpy, tensorlift
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        os.chdir(sys.argv[1])
        def meanwhile(done, total):
            before = set(os.listdir())
            tensorlift.save({}, "other.safetensors")
            assert len(before) > 40 and set(os.listdir()) > before
            os._exit(0)
        tensors = {str(i): numpy.ones(9) for i in range(40)}
        tensorlift.save(tensors, "model.safetensors", shard_size=1, progress=meanwhile)
    """
    python(script, tmp_path)
    assert len(list(tmp_path.glob(".*"))) > 40
    tensorlift.save({}, tmp_path / "model.safetensors")
    assert {file.name for file in tmp_path.iterdir()} == {"model.safetensors", "other.safetensors"}


@pytest.mark.full
def test_diffusers_and_accelerate_read_the_last_save_whatever_its_form(tmp_path):
    torch, diffusers = pytest.importorskip("torch"), pytest.importorskip("diffusers")
    accelerate = pytest.importorskip("accelerate")

    def model():
        return diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4)

    for variant, name in [(None, "diffusion_pytorch_model"), ("fp16", "diffusion_pytorch_model.fp16")]:
        model().save_pretrained(tmp_path / name, max_shard_size="10KB", variant=variant)
        for shard_size in ("20KB", None):
            newer = model().state_dict()
            tensorlift.save(newer, tmp_path / name / f"{name}.safetensors", shard_size=shard_size)
            loaded = [diffusers.AutoencoderKL.from_pretrained(tmp_path / name, variant=variant)]
            if shard_size and not variant:
                loaded.append(model())
                accelerate.load_checkpoint_in_model(loaded[1], tmp_path / name)
            assert all(torch.equal(each.state_dict()[key], newer[key]) for each in loaded for key in newer)
        assert {file.name for file in (tmp_path / name).iterdir()} == {"config.json", f"{name}.safetensors"}


@pytest.mark.full
def test_transformers_reads_shards_that_replaced_its_own(tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=2, n_embd=32, n_head=2, vocab_size=100)
    transformers.GPT2Model(config).save_pretrained(tmp_path, max_shard_size="50KB")
    newer = transformers.GPT2Model(config).state_dict()
    tensorlift.save(newer, tmp_path / "model.safetensors", {"format": "pt"}, shard_size="150KB")
    found = transformers.GPT2Model.from_pretrained(tmp_path).state_dict()
    assert all(torch.equal(found[name], newer[name]) for name in newer)
    shards = {"model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"}
    assert {file.name for file in tmp_path.iterdir()} == shards | {"config.json", "model.safetensors.index.json"}


def test_a_full_disk_keeps_the_old_checkpoint_and_gets_its_space_back(tmp_path):
    if subprocess.run(["unshare", "-m", "true"], capture_output=True).returncode:
        pytest.skip("this user cannot make a mount namespace")
    script = """if True:
        import errno, os, numpy, pytest, tensorlift
        def save(value, count):
            tensors = {str(i): numpy.full(300_000, value, "u1") for i in range(count)}
            tensorlift.save(tensors, "model.safetensors", shard_size=300_000)
        save(1, 2)
        before = sorted(os.listdir())
        with pytest.raises(OSError, match="Free some space") as raised:
            save(2, 6)
        assert (raised.value.errno, sorted(os.listdir())) == (errno.ENOSPC, before)
        assert [array.max() for array in tensorlift.load(".", framework="np").values()] == [1, 1]
        save(3, 4)
    """
    shell = 'mount -t tmpfs -o size=2m none "$1" && cd "$1" && exec "$2" -c "$3"'
    line = ["unshare", "-m", "sh", "-c", shell, "-", tmp_path, sys.executable, script]
    done = subprocess.run(line, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_small_saves_into_a_crowded_folder_remove_what_a_dead_writer_left(tmp_path):
    for number in range(300):
        (tmp_path / f"{number:040}").touch()
    tensors, left = {"w": np.ones(3)}, tmp_path / f".tensorlift-draft-{1:016}-{2:016}"
    tensorlift.save(tensors, tmp_path / "a.safetensors")
    left.write_bytes(b"part of a save")
    wait_for(lambda: tensorlift.save(tensors, tmp_path / "a.safetensors") or not left.exists())
    assert len(list(tmp_path.iterdir())) == 301
