"""vLLM tells a connector nothing when a worker replaces weights in place, so this watches the calls that do."""

from collections.abc import Callable
from typing import Any

from .._host import Host


def watch(replacing: Callable[[], None]) -> Host:
    """`replacing` is called before each, on the thread that runs the steps, until the result is restored."""
    from vllm.v1.worker.gpu_worker import Worker  # also the CPU worker's base, and no business of the scheduler's

    def reload_weights(worker: Any, *args: Any, **kwargs: Any) -> Any:
        replacing()
        return reload(worker, *args, **kwargs)

    def add_lora(worker: Any, lora_request: Any) -> Any:
        if lora_request.load_inplace:
            replacing()
        return add(worker, lora_request)

    host, reload, add = Host("vllm"), Worker.reload_weights, Worker.add_lora
    host.replace(Worker, "reload_weights", reload_weights)
    host.replace(Worker, "add_lora", add_lora)
    return host
