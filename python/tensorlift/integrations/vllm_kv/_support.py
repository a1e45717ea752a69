"""What vLLM says about its interface, its engine and its cache, and which of those the connector refuses.

A cache is accepted only if its kind is known: a new kind may keep or read other tokens than the entries hold.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NoReturn

from vllm import SamplingParams, envs
from vllm.config import get_current_vllm_config_or_none
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.platforms import current_platform
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched import output
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from ._keys import Group

# Exactly these: a subclass may not keep one state for each token.
_ATTENTION_SPECS = ("AttentionSpec", "FullAttentionSpec", "MLAAttentionSpec", "SlidingWindowSpec")
_RECURRENT_SPEC = "MambaSpec"
_WINDOW_MANAGERS = ("SlidingWindowManager", "DFlashSlidingWindowManager")

# What is used only once requests run. A hook that vLLM no longer calls would hang them, or hide a failed load.
_HOOKS = """register_kv_caches get_handshake_metadata start_load_kv wait_for_save get_transfer_results
    get_block_ids_with_load_errors build_connector_worker_meta bind_kv_cache_manager
    set_xfer_handshake_metadata_pp_aware on_new_request get_num_new_matched_tokens update_state_after_alloc
    build_connector_meta update_connector_output request_finished has_pending_block_frees has_pending_push_work
    reset_cache"""
_REQUEST = """request_id all_token_ids num_tokens num_prompt_tokens num_computed_tokens cache_salt lora_request
    mm_features prompt_embeds resumable sampling_params shared_prefix_boundary"""


def check_interface(connector: type) -> None:
    """Raises AttributeError for a name that this vLLM lacks, or newly requires."""
    request = Request(request_id="", prompt_token_ids=[0], sampling_params=SamplingParams(), pooling_params=None)
    skips_reading(request)
    for owner, names in [
        (base.KVConnectorBase_V1, _HOOKS),
        (request, _REQUEST),
        (BlockPool, "touch free_blocks get_new_blocks get_num_free_blocks"),
        (KVCacheManager, "get_blocks"),
        (output.SchedulerOutput, "num_scheduled_tokens preempted_req_ids kv_connector_block_state"),
        (output.KVConnectorBlockState, "boundary_state_offloads"),
        (KVConnectorOutput, "kv_connector_worker_meta"),
        (base.KVConnectorTransferResults, "finished_recving failed_recving"),
    ]:
        fields = {field.name for field in dataclasses.fields(owner)} if dataclasses.is_dataclass(owner) else ()
        for name in names.split():
            if name not in fields:
                getattr(owner, name)
    if required := sorted(getattr(connector, "__abstractmethods__", ())):
        raise AttributeError(f"a connector must have {required[0]}")


def skips_reading(request: Any) -> bool:
    newer = hasattr(request, "skip_reading_external_kv")
    return bool(request.skip_reading_external_kv if newer else request.skip_reading_prefix_cache)


def layer_specs(group: Any) -> dict[str, Any]:
    if hasattr(group, "manager_config"):
        return dict(group.kv_cache_specs)
    own = getattr(group.kv_cache_spec, "kv_cache_specs", None)
    if own:
        return {name: own[name] for name in group.layer_names if name in own}
    return dict.fromkeys(group.layer_names, group.kv_cache_spec)


def page_tokens(group: Any) -> int:
    return int((group if hasattr(group, "manager_config") else group.kv_cache_spec).block_size)


def is_recurrent(spec: Any) -> bool:
    return type(spec).__name__ == _RECURRENT_SPEC


def page_bytes(spec: Any) -> int:
    return int(spec.state_content_size_bytes if is_recurrent(spec) else spec.unpadded_page_size_bytes)


def scheduler_groups(cache: Any, managers: Sequence[Any]) -> list[Group]:
    """A window is measured on the manager that frees the pages outside it, wherever vLLM keeps its size."""
    far = 1 << 40
    groups = []
    for group, manager in zip(cache.kv_cache_groups, managers, strict=True):
        kind, kept = type(manager).__name__, far - manager.get_num_skipped_tokens(far)
        if kind == "FullAttentionManager" and kept == far:
            groups.append(Group(page_tokens(group)))
        elif kind in _WINDOW_MANAGERS and kept < far:
            groups.append(Group(page_tokens(group), max(1, kept)))
        elif kind == "MambaManager" and kept == 1:
            groups.append(Group(page_tokens(group), 1, recurrent=True))
        elif kind == "ChunkedLocalAttentionManager":
            _refuse("chunked attention in a cache of its own", "Pass --disable-hybrid-kv-cache-manager.")
        else:
            _refuse(f"layers whose cache a {kind} manages")
    return groups


def computed_tail(config: Any, cache: Any) -> int:
    """The tokens that a hit must leave: the last for its logits, and more for some drafters and recurrent kernels."""
    policies = (group.manager_config.params for group in cache.kv_cache_groups if hasattr(group, "manager_config"))
    aligned = any(getattr(policy, "prefill_chunk_alignment", 1) > 1 for policy in policies)
    return max(1 + aligned, getattr(config, "num_hash_lookahead_tokens", 0))


def check_supported(config: Any, cache: Any) -> None:
    _check_engine(config)
    if not cache.kv_cache_groups:
        _refuse("a model without a KV cache")
    for number, group in enumerate(cache.kv_cache_groups):
        for spec in layer_specs(group).values():
            _check_layer(config, spec)
        if group.host_resident or number not in cache.prefix_cacheable_group_ids:
            _refuse("a cache that vLLM keeps from connectors")


def _check_layer(config: Any, spec: Any) -> None:
    name = type(spec).__name__
    kind = f"layers whose cache is a {name}"
    if is_recurrent(spec):
        if not config.cache_config.enable_prefix_caching:  # then the one state is overwritten while a put reads it
            _refuse("recurrent layers without prefix caching", "Pass --enable-prefix-caching.")
    elif name == "ChunkedLocalAttentionSpec":
        _refuse(kind, "Pass --disable-hybrid-kv-cache-manager.")
    elif name not in _ATTENTION_SPECS:
        _refuse(kind)
    elif getattr(spec, "non_causal", False) or spec.tokens_per_state != 1:
        _refuse(f"{kind} that is not causal, or is compressed")


def _check_engine(config: Any) -> None:
    model, parallel = config.model_config, config.parallel_config
    prefix_caching = config.cache_config.enable_prefix_caching
    outermost = (get_current_vllm_config_or_none() or config).kv_transfer_config
    # vLLM turns prefix caching off for its plain CPU kernel, which continues a prompt inexactly.
    inexact = current_platform.is_cpu() and model.use_mla and not prefix_caching
    unsupported = {
        "MLA on a CPU without prefix caching": inexact,
        "a model that does not generate token by token": model.runner_type != "generate" or model.is_diffusion,
        "context parallelism": parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1,
        "the external launcher": parallel.distributed_executor_backend == "external_launcher",
        "elastic expert parallelism, whose new ranks read no weights": parallel.enable_elastic_ep,
        "fault tolerance, under which a step that failed could be saved": parallel.enable_fault_tolerance,
        "weights that are updated while serving": config.weight_transfer_config is not None,
        "a worker extension, which can change the weights unseen": parallel.worker_extension_cls,
        "MultiConnector, under which it could save what another failed to load": (
            outermost.kv_connector == "MultiConnector"
        ),
    }
    for what, present in unsupported.items():
        if present:
            _refuse(what)
    # Where a prompt's tokens attend to later ones, that vLLM turns both off is its only sign.
    if not prefix_caching and not config.scheduler_config.enable_chunked_prefill:
        _refuse(
            "a model with neither prefix caching nor chunked prefill, whose attention may not be causal",
            "Turn either on if vLLM allows it, or run without the connector.",
        )
    # With drafts, that runner ends the connector's step on the last stage alone, so the others would never save.
    is_v1 = not getattr(config, "use_v2_model_runner", True)
    if config.speculative_config and parallel.pipeline_parallel_size > 1 and is_v1:
        _refuse("speculative decoding in a pipeline under the V1 model runner", "Use the V2 runner, or drop one.")
    # Such an engine goes to sleep without the steps that would report the last saves, and fails to free their pages.
    if model.enable_sleep_mode and config.kv_transfer_config.is_kv_producer and not envs.VLLM_ENABLE_V1_MULTIPROCESSING:
        _refuse("sleep mode for an engine in its caller's process", "Unset VLLM_ENABLE_V1_MULTIPROCESSING.")


def _refuse(what: str, remedy: str = "Run without the connector.") -> NoReturn:
    raise ValueError(f"Tensorlift's KV connector does not support {what}. {remedy}")
