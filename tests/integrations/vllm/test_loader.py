"""`--load-format tensorlift` in a real vLLM on the CPU, which tools/install-vllm sets up."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import vllm

import tensorlift

SCRIPT = """
import json, sys, tensorlift, vllm
model = vllm.LLM(sys.argv[1], load_format=sys.argv[2], dtype="float32", max_model_len=128, enforce_eager=True)
answer = model.generate("The capital of France is", vllm.SamplingParams(temperature=0, max_tokens=16))[0].outputs[0]
with open(sys.argv[3], "w") as file:
    json.dump([answer.text, list(answer.token_ids), tensorlift.stats()["bytes"]], file)
"""


@pytest.mark.full
@pytest.mark.hub
def test_it_generates_the_same_tokens_as_the_default_loader(build, tmp_path, stored_bytes):
    python, environment = vllm.python(build), vllm.environment(tmp_path)
    hub = pytest.importorskip("huggingface_hub")
    model = Path(
        hub.snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"])
    )

    def generate(load_format):
        line = [python, "-c", SCRIPT, model, load_format, tmp_path / "answer"]
        subprocess.run(line, env=environment, check=True, timeout=1200)
        return json.loads((tmp_path / "answer").read_text())

    text, tokens, _ = generate("auto")
    assert "Paris" in text
    assert generate("tensorlift") == [text, tokens, stored_bytes(model)]


MIXED = """
import sys
from vllm.config import LoadConfig
from tensorlift.integrations._vllm_loader import TensorliftLoader
next(TensorliftLoader(LoadConfig())._weights(sys.argv[1:]))
"""


@pytest.mark.full
def test_shards_of_two_saves_are_refused(build, tmp_path):
    for step in "12":
        (tmp_path / step).mkdir()
        tensors = dict.fromkeys("ab", np.zeros(1000, "f4"))
        tensorlift.save(tensors, tmp_path / step / "model.safetensors", shard_size=5000)
    first, second = sorted((tmp_path / "1").glob("*.safetensors"))
    (tmp_path / "2" / second.name).replace(second)
    line = [vllm.python(build), "-c", MIXED, first, second]
    done = subprocess.run(line, env=vllm.environment(tmp_path), capture_output=True, text=True, timeout=600)
    assert "come from different saves" in done.stderr


TWO_THREADS = """
import concurrent.futures, sys, tensorlift
from vllm.config import LoadConfig
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from tensorlift.integrations._vllm_loader import TensorliftLoader

def load(loader):
    [(name, tensor)] = loader._get_weights_iterator(DefaultModelLoader.Source(sys.argv[1], None))
    print("loaded", name, int(tensor.sum()), tensorlift.stats()["bytes"])

class Interrupted(TensorliftLoader):
    def _prepare_weights(self, *arguments):
        with concurrent.futures.ThreadPoolExecutor(1) as other:
            other.submit(load, DefaultModelLoader(LoadConfig())).result()
        return super()._prepare_weights(*arguments)

load(Interrupted(LoadConfig()))
load(DefaultModelLoader(LoadConfig()))
"""


def test_a_default_loader_on_another_thread_keeps_its_own_reader(build, tmp_path):
    tensorlift.save({"a": np.ones(1000, "f4")}, tmp_path / "model.safetensors")
    line = [vllm.python(build), "-c", TWO_THREADS, tmp_path]
    done = subprocess.run(line, env=vllm.environment(tmp_path), capture_output=True, text=True, timeout=600)
    loads = [line for line in done.stdout.splitlines() if line.startswith("loaded")]
    assert loads == ["loaded a 1000 0", "loaded a 1000 4000", "loaded a 1000 4000"], done.stderr


PICKLES = """
import sys, torch, tensorlift
from vllm.config import LoadConfig
from tensorlift.integrations._vllm_loader import TensorliftLoader
weight = torch.arange(1000.0).view(10, 100).t()
for content in {"a": weight}, {"a": weight, "step": 3}, {"a": weight.to_sparse()}:
    torch.save(content, sys.argv[1] + "/pytorch_model.bin")
    loaded = dict(TensorliftLoader(LoadConfig())._get_weights_iterator(TensorliftLoader.Source(sys.argv[1], None)))
    print("loaded", *loaded, torch.equal(loaded["a"].to_dense(), weight), tensorlift.stats()["bytes"])
"""


def test_a_plain_pytorch_checkpoint_goes_through_the_engine_and_others_stay_with_vllm(build, tmp_path):
    line = [vllm.python(build), "-c", PICKLES, tmp_path]
    done = subprocess.run(line, env=vllm.environment(tmp_path), capture_output=True, text=True, timeout=600)
    loads = [line.removeprefix("loaded ") for line in done.stdout.splitlines() if line.startswith("loaded")]
    assert loads == ["a True 4000", "a step True 4000", "a True 4000"], done.stderr


LATER_RELEASE = """
import os, sys, tensorlift, vllm
from vllm.config import LoadConfig
from vllm.model_executor.model_loader import default_loader, weight_utils
vllm.__version__ = "9.0.0"
reader = weight_utils.safetensors_weights_iterator

def negating(*args, **kwargs):
    return ((name, -tensor) for name, tensor in reader(*args, **kwargs))

def directly(self, source):
    return reader([source.model_or_path + "/model.safetensors"], False)

for change in ("none", "values", "uncalled", "gone"):
    if os.fork():
        assert os.wait()[1] == 0
        continue
    if change == "values":
        default_loader.safetensors_weights_iterator = weight_utils.safetensors_weights_iterator = negating
    if change in ("uncalled", "gone"):
        default_loader.DefaultModelLoader._get_weights_iterator = directly
    if change == "gone":
        del default_loader.safetensors_weights_iterator
    sys.modules.pop("tensorlift.integrations._vllm_loader", None)
    from tensorlift.integrations._vllm_loader import TensorliftLoader
    [(_, tensor)] = TensorliftLoader(LoadConfig())._get_weights_iterator(TensorliftLoader.Source(sys.argv[1], None))
    print("loaded", change, int(tensor.sum()), tensorlift.stats()["bytes"], flush=True)
    os._exit(0)
"""


@pytest.mark.full
def test_a_later_release_is_served_unless_its_reader_has_changed(build, tmp_path):
    tensorlift.save({"a": np.ones(1000, "f4")}, tmp_path / "model.safetensors")
    line = [vllm.python(build), "-c", LATER_RELEASE, tmp_path]
    done = subprocess.run(line, env=vllm.environment(tmp_path), capture_output=True, text=True, timeout=600)
    loads = [line.removeprefix("loaded ") for line in done.stdout.splitlines() if line.startswith("loaded")]
    assert loads == ["none 1000 4000", "values -1000 0", "uncalled 1000 0", "gone 1000 0"], done.stderr
    assert done.stderr.count("leaves the weight loader of vllm 9.0.0 alone") == 3


PACKED = """
import sys
from vllm.config import LoadConfig
from tensorlift.integrations._vllm_loader import TensorliftLoader
source = TensorliftLoader.Source(sys.argv[1], None, prefix="draft.")
tensors = TensorliftLoader(LoadConfig())._get_weights_iterator(source)
print("loaded", [(name, int(each.sum())) for name, each in tensors])
"""


def test_a_folder_of_tlpack_shards_is_found(build, tmp_path):
    tensorlift.save({"a": np.ones(1000, "f4"), "b": np.ones(900, "f4")}, tmp_path / "model.tlpack", shard_size=5000)
    line = [vllm.python(build), "-c", PACKED, tmp_path]
    done = subprocess.run(line, env=vllm.environment(tmp_path), capture_output=True, text=True, timeout=600)
    assert "loaded [('draft.a', 1000), ('draft.b', 900)]" in done.stdout, done.stderr


NEWEST = """
import sys, tensorlift
from vllm.config import LoadConfig
from vllm.model_executor.model_loader import default_loader, get_model_loader
from tensorlift.integrations.vllm import register
register()
loader = get_model_loader(LoadConfig(load_format="tensorlift"))
for folder in sys.argv[1:]:
    before = tensorlift.stats()["bytes"]
    loaded = {name: int(tensor.sum()) for name, tensor in loader._get_weights_iterator(loader.Source(folder, None))}
    print("loaded", *loaded.values(), tensorlift.stats()["bytes"] - before)
del sys.modules["tensorlift.integrations._vllm_loader"], default_loader.DefaultModelLoader
register()
"""


@pytest.mark.full
def test_the_newest_release_maps_engram_tables_itself_and_a_moved_loader_is_only_reported(build, tmp_path):
    tables = ["layers.1.engram.embed.weight", "ple.ple_embedding.ngram_embedding.shard_0.weight"]
    tensors = dict.fromkeys(tables, np.ones(500, "f4")) | {"layers.1.engram.wkv.weight": np.ones(1000, "f4")}
    for kind in ("safetensors", "tlpack"):
        (tmp_path / kind).mkdir()
        tensorlift.save(tensors, tmp_path / kind / f"model.{kind}")
    line = [vllm.python(build, newest=True), "-c", NEWEST, tmp_path / "safetensors", tmp_path / "tlpack"]
    done = subprocess.run(line, env=vllm.environment(tmp_path), capture_output=True, text=True, timeout=600)
    loads = [line.split()[1:] for line in done.stdout.splitlines() if line.startswith("loaded")]
    assert [each[:3] for each in loads] == [["1000", "500", "500"]] * 2, done.stderr
    assert loads[0][3] == "4000"
    assert done.returncode == 0
    assert "its interface has changed" in done.stderr
    assert "Traceback" not in done.stderr
