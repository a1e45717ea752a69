"""Runs in vLLM's Python: a CPU engine with UCM's own connector over Tensorlift's store.

Usage: serve.py UCM PACKAGES MODEL FOLDER LAYERWISE. UCM insists on a GPU, so its device is a mock. Prints JSON last.
"""

import json
import sys
from pathlib import Path
from unittest import mock

import vllm
from vllm.config import KVTransferConfig

installed, packages, model, folder, layerwise = sys.argv[1:]
sys.path += [installed, packages]
if not any(Path(installed).glob(f"ucm/shared/infra/*{sys.implementation.cache_tag}*")):  # its compiled parts
    compiled = sys.modules["ucm.shared.infra.ucmlogger"] = sys.modules["ucm.shared.metrics"] = mock.MagicMock()
    compiled.ucmmetrics.get_all_stats_and_clear.return_value = {}, {}, {}

from ucm.integration.vllm import ucm_connector  # noqa: E402

ucm_connector.current_platform = mock.Mock(device_type="cuda", is_cuda_alike=lambda: True)
ucm_connector.get_current_device_id = lambda: 0
ucm_connector.create_device = lambda: mock.Mock(get_event_handle=lambda: 0, elapsed_time_ms=lambda *_: 0.0)

store = {"ucm_connector_name": "TensorliftStore", "ucm_connector_module_path": "tensorlift.integrations.ucm"}
store["ucm_connector_config"] = {"storage_backends": folder, "lookup_timeout_ms": 60000}
transfer = KVTransferConfig(
    kv_connector="UCMConnector",
    kv_connector_module_path=ucm_connector.__name__,
    kv_role="kv_both",
    kv_connector_extra_config={"ucm_connectors": [store], "use_layerwise": layerwise == "True"},
)
llm = vllm.LLM(
    model,
    kv_transfer_config=transfer,
    dtype="float32",
    block_size=32,
    max_model_len=512,
    kv_cache_memory_bytes=16 << 20,
    enable_prefix_caching=False,
    enforce_eager=True,
    skip_tokenizer_init=True,
)


def answer(prompt):
    """The tokens, their log probabilities, and how many of the prompt's were not computed."""
    sampling = vllm.SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=0)
    (output,) = llm.generate({"prompt_token_ids": prompt}, sampling, use_tqdm=False)
    tokens, steps = list(output.outputs[0].token_ids), output.outputs[0].logprobs
    return tokens, [step[token].logprob for token, step in zip(tokens, steps, strict=True)], output.num_cached_tokens


def entries():
    return {path for path in Path(folder).rglob("*") if path.is_file() and path.stat().st_size > 4096}


def overwrite_pages():
    """So that a hit cannot live off what its pages held before."""
    llm.generate({"prompt_token_ids": [7] * 31}, vllm.SamplingParams(max_tokens=1), use_tqdm=False)
    context = llm.llm_engine.vllm_config.compilation_config.static_forward_context
    for layer in context.values():
        layer.kv_cache.data.zero_()


prompt, answers = list(range(3, 153)), []
for damage in (False, False, True, False):
    for entry in entries() if damage else ():
        data = entry.read_bytes()
        entry.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    answers.append(answer(prompt))
    overwrite_pages()
    assert damage or entries()
print(json.dumps(answers))
