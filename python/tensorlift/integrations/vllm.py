"""vLLM's plug-in. Every vLLM beside Tensorlift imports this, so one whose interface has moved gets only a message."""

import contextlib

from ._patching.host import Host

__all__: list[str] = []  # vLLM finds it by its entry point


def register() -> None:
    """vLLM calls this in each of its processes, through the `vllm.general_plugins` entry point."""
    try:
        from vllm.model_executor.model_loader import register_model_loader

        from ._vllm_loader import TensorliftLoader

        register_model_loader("tensorlift")(TensorliftLoader)
    except (ImportError, AttributeError) as error:
        Host("vllm").report_off("the weight loader", f"its interface has changed ({error})")
    try:
        from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

        with contextlib.suppress(ValueError):  # it may be called twice
            KVConnectorFactory.register_connector(
                "TensorliftConnector", f"{__package__}.vllm_kv", "TensorliftConnector"
            )
    except (ImportError, AttributeError) as error:
        Host("vllm").report_off("the KV cache", f"its interface has changed ({error})")
