"""What `save` puts on disk, as other programs see it."""

import json
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorlift

texts = st.text(
    st.characters(min_codepoint=1, exclude_categories=["Cs"]) | st.sampled_from('\x1f\x7f\\"\t/'), max_size=6
)
arrays = st.builds(np.ones, st.lists(st.integers(0, 3), max_size=3), st.sampled_from(list("?bBhHiIlLefdF")))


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
        assert (tmp_path / shard).read_bytes() == safetensors.numpy.save(own, {"format": "pt"})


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
