"""Runs in vLLM's own Python. Each connection to the socket gets a new process, and calls the methods of an `Engine`.

They are forks, since importing vLLM takes longer than starting it with a tiny model.
"""

import importlib
import itertools
import os
import signal
import sys
import traceback
from collections import Counter
from multiprocessing.connection import Listener
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import triton.backends

# vLLM runs the V2 runner on a CPU only where Triton has a back end for that. The interpreter does as well.
with mock.patch.dict(
    triton.backends.backends, {"cpu": SimpleNamespace(driver=None)} if "TRITON_INTERPRET" in os.environ else {}
):
    import vllm.triton_utils

from vllm.config import KVTransferConfig
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.engine.utils import _apply_dp_identity_suffix
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.worker.cpu_worker import CPUWorker

IS_NEWEST = hasattr(specs, "ManagerConfig")

IMPORTED_ONCE = ["entrypoints.llm", "v1.engine.core", "model_executor.models.llama"]


def as_on_a_gpu(options, replica):
    """The CPU's platform spawns processes, overrules these options, and skips a run that pipelines need."""
    platform = type(current_platform)
    adjust = platform.check_and_update_config

    def adjust_less(config):
        adjust(config)
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
        config.scheduler_config.async_scheduling = options.get("async_scheduling", False)
        config.cache_config.enable_prefix_caching |= options.get("enable_prefix_caching", False)
        if replica is not None:
            _apply_dp_identity_suffix(config, replica)
        if config.parallel_config.pipeline_parallel_size > 1 and not IS_NEWEST:
            from vllm.v1.worker.cpu_model_runner import CPUModelRunner

            CPUWorker._should_warm_up_model = lambda _: True
            CPUModelRunner.warming_up_model = CPUModelRunner.profile_run

    platform.check_and_update_config = staticmethod(adjust_less)
    platform.is_sleep_mode_available = lambda _: True


def avoid_failing_kernels(config):
    """On a CPU these models fail without the connector too."""
    if '"mamba2"' in config:  # it asks for a state from within a step
        del importlib.import_module("vllm.model_executor.layers.mamba.mamba_mixer2").MambaMixer2.get_kv_cache_spec
    if '"qwen3_5_text"' in config:  # the AVX-512 convolution refuses its strides
        torch.cpu._is_avx512_bf16_supported = lambda: False


class Extension:
    """For a worker."""


def ucm_store(worker, config, folder):
    """The constructor of UCM's connector needs an accelerator, so only the method that makes the store runs."""
    from ucm.integration.vllm import ucm_connector as ucm

    connector = object.__new__(ucm.UCMDirectConnector)
    settings = {"ucm_connector_name": "TensorliftStore", "ucm_connector_module_path": "tensorlift.integrations.ucm"}
    settings["ucm_connector_config"] = {"storage_backends": folder}
    vars(connector).update(_vllm_config=config, connector_configs=[settings], unique_id="x", is_mla=False)
    vars(connector).update(_role=ucm.KVConnectorRole.WORKER if worker else ucm.KVConnectorRole.SCHEDULER)
    vars(connector).update(device_id=0, blocks_per_chunk=1, launch_config={})
    nothing = torch.zeros(1)
    layout = SimpleNamespace(
        tensor_size_list=[4096], shard_size=4096, block_size=4096, base_ptrs=nothing, buffer_sizes=nothing
    )
    with (
        mock.patch.object(ucm.UCMDirectConnector, "_gc_owner", False),
        mock.patch.object(ucm.UCMDirectConnector, "_publish_block_size"),
    ):
        return connector._create_store(layout)


class Engine:
    llm = None

    def start(self, model, settings, environment, transfer, replica=None, combined=False, whole_media=False, **options):
        os.environ.update(environment)
        as_on_a_gpu(options, replica)
        avoid_failing_kernels("".join(path.read_text() for path in Path(model).glob("config.json")))
        if whole_media:  # no attention back end for the CPU has it, so only the connector is told
            connector = importlib.import_module("tensorlift.integrations.vllm_kv._connector")
            scheduler = connector.Scheduler
            connector.Scheduler = lambda *args, **kwargs: scheduler(*args, **kwargs | {"whole_media": True})
        if settings is not None:
            transfer = {"kv_connector": "TensorliftConnector", "kv_role": "kv_both"} | transfer
            transfer["kv_connector_extra_config"] = settings
            if combined:
                inner = {"connectors": [transfer]}
                transfer = transfer | {"kv_connector": "MultiConnector", "kv_connector_extra_config": inner}
            options["kv_transfer_config"] = KVTransferConfig(**transfer)
        self.llm = vllm.LLM(model, **options)
        if options.get("async_scheduling"):
            assert self.llm.llm_engine.engine_core.engine_core.batch_queue is not None

    def save_only_offered_states(self):
        """As with a GPU's kernels, which write the state from within a step. A CPU's cannot."""
        self.llm.llm_engine.engine_core.engine_core.scheduler.connector._scheduler._note_step_end = lambda *_: None

    def generate(self, prompts, count=8, lora=None, sampling=None, **extra):
        """For each prompt: the tokens, their log probabilities, and how many of the prompt's were not computed."""
        sampling = vllm.SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, logprobs=0, **(sampling or {}))
        inputs = [{"prompt_token_ids": prompt, **extra} for prompt in prompts]
        answers = []
        for output in self.llm.generate(inputs, sampling, lora_request=lora and LoRARequest(*lora), use_tqdm=False):
            tokens, steps = list(output.outputs[0].token_ids), output.outputs[0].logprobs
            scores = [step[token].logprob for token, step in zip(tokens, steps, strict=True)]
            answers.append((tokens, scores, output.num_cached_tokens))
        return answers

    def reset_prefix_cache(self):
        """Empties vLLM's own cache, which it refuses while any page is held. Only a step reports finished saves."""
        for _ in range(3000):
            self.generate([[1]], 1)
            if self.llm.reset_prefix_cache():
                return self.generate([[1]], 1)
        raise AssertionError("some pages are never freed")

    def reset_for_new_weights(self):
        return self.llm.reset_prefix_cache(reset_connector=True)

    def reload_weights(self, folder):
        self.llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})

    def edit_weights(self, way):
        name = "model.layers.0.input_layernorm.weight"
        if way == "collective_rpc":
            self.llm.collective_rpc(lambda worker: len(worker.get_model().get_parameter(name).data.neg_()))
        else:
            model = self.llm.llm_engine.model_executor.driver_worker.get_model()
            model.load_weights([(name, -model.get_parameter(name))])

    def open_ucm(self, installed, folder, cache_dtype="auto"):
        sys.path += installed
        if not any(Path(installed[0]).glob(f"ucm/shared/infra/*{sys.implementation.cache_tag}*")):
            sys.modules |= dict.fromkeys(["ucm.shared.infra.ucmlogger", "ucm.shared.metrics.ucmmetrics"], mock.Mock())
        config, worker = self.llm.llm_engine.vllm_config, self.llm.llm_engine.model_executor.driver_worker
        config.kv_transfer_config = KVTransferConfig()
        with mock.patch.object(config.cache_config, "cache_dtype", cache_dtype):
            self.ucm = worker.apply_model(lambda _: ucm_store(True, config, folder)), ucm_store(False, config, folder)

    def use_ucm(self):
        """Whether the scheduler finds a block, and whether the worker gets it. Then the worker saves it."""
        (worker, scheduler), page = self.ucm, torch.ones(1024)
        found = scheduler.lookup([b"block"])[0]
        loaded = worker.load_data([b"block"], [0], [[page.data_ptr()]]).job.wait()[0]
        worker.wait(worker.dump_data([b"block"], [0], [[page.data_ptr()]]))
        return found, loaded

    def outside_weights(self, folder):
        from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

        from tensorlift.integrations.vllm_kv import _identity as identity

        model = SimpleNamespace(secondary_weights=[DefaultModelLoader.Source(folder, None)])
        return identity.outside_weights(self.llm.llm_engine.vllm_config, model, "")

    def replace_adapter_after_a_step(self, prompt, old, new, way):
        engine, sampling = self.llm.llm_engine, vllm.SamplingParams(max_tokens=1)
        engine.add_request("running", {"prompt_token_ids": prompt}, sampling, lora_request=LoRARequest("a", 1, old))
        (request,) = engine.engine_core.engine_core.scheduler.requests.values()
        while not request.num_computed_tokens:
            engine.step()
        replacement = LoRARequest("a", 1, new, load_inplace=True)
        if way == "call":
            engine.add_lora(replacement)
        else:
            engine.add_request("replacing", {"prompt_token_ids": prompt[:9]}, sampling, lora_request=replacement)
        while engine.has_unfinished_requests():
            engine.step()

    def abort_while_loading(self, prompt):
        engine = self.llm.llm_engine
        scheduler = engine.engine_core.engine_core.scheduler
        engine.add_request("aborted", {"prompt_token_ids": prompt}, vllm.SamplingParams())
        while not any(request.status.name == "WAITING_FOR_REMOTE_KVS" for request in scheduler.requests.values()):
            assert not engine.step()
        engine.abort_request(["aborted"])

    def race(self, prompts):
        """The prompts' indexes, in the order in which they are answered."""
        engine, order = self.llm.llm_engine, []
        for index, prompt in enumerate(prompts):
            engine.add_request(str(index), {"prompt_token_ids": prompt}, vllm.SamplingParams(max_tokens=2))
        while engine.has_unfinished_requests():
            order += [int(output.request_id) for output in engine.step() if output.finished]
        return order

    def metrics(self):
        found = Counter()
        for metric in self.llm.get_metrics():
            labels = [metric.labels[name] for name in ("operation", "result") if name in metric.labels]
            found[" ".join([metric.name.removeprefix("vllm:"), *labels])] += getattr(metric, "value", 0)
        return found

    def import_connector(self, change):
        """As vLLM does, after a change such as a later release might make."""
        from vllm.distributed.kv_transfer.kv_connector.v1 import base
        from vllm.v1.request import Request

        if change == "module":
            sys.modules["vllm.v1.metrics.cache_hit_source"] = None
        elif change == "hook":
            del base.KVConnectorBase_V1.get_transfer_results
        else:
            del Request.num_tokens
        return importlib.import_module("tensorlift.integrations.vllm_kv").TensorliftConnector

    def gpu_layouts(self):
        """The shape, strides and offset of the layers that vLLM would make on a GPU, and a page's bytes."""
        common = {"block_size": 32, "head_size": 8, "dtype": torch.bfloat16}
        attention = specs.AttentionSpec if IS_NEWEST else specs.FullAttentionSpec
        kinds = {
            "attention": attention(num_kv_heads=4, **common),
            "latent": specs.MLAAttentionSpec(num_kv_heads=1, **common),
            "padded": attention(num_kv_heads=4, page_size_padded=5120, **common),
            "rocm": attention(num_kv_heads=4, num_head_slots=2, state_content_bytes=64, **common),
        }
        found = {}
        for (kind, spec), layout, kernel in itertools.product(kinds.items(), KVCacheLayout, (32, 16)):
            raw = torch.empty(3 * 6 * spec.page_size_bytes, dtype=torch.int8)
            try:
                layer_stride, block_stride, *_ = specs.compute_layout_strides(spec, 6, 3, layout)
                placed = specs.KVCacheTensor(len(raw), list("abc"), layer_stride, block_stride)
                views = specs.create_kv_cache_views(raw, spec, 6, layout, placed, kernel)
            except (AssertionError, ValueError):  # vLLM refuses the combination
                continue
            layers = [(tuple(view.shape), view.stride(), view.storage_offset()) for view in views]
            found[kind, layout.name, kernel] = layers, spec.unpadded_page_size_bytes
        return found


def serve(connection):
    engine = Engine()
    while call := connection.recv():
        name, args, kwargs = call
        try:
            connection.send((getattr(engine, name)(*args, **kwargs), None))
        except Exception as error:
            connection.send((None, f"{error}\n{traceback.format_exc()}"))
    if engine.llm:
        engine.llm.llm_engine.engine_core.shutdown()


if __name__ == "__main__":
    for module in IMPORTED_ONCE:
        importlib.import_module(f"vllm.{module}")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener = Listener(sys.argv[1])
    while True:
        with listener.accept() as accepted:
            if not os.fork():
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                try:
                    serve(accepted)
                finally:
                    os._exit(0)
