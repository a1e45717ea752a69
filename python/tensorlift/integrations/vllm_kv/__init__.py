"""vLLM's KV connector. Only the class itself needs vLLM to be installed."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._connector import TensorliftConnector

__all__ = ["TensorliftConnector"]

log = logging.getLogger("vllm.tensorlift")  # under vLLM's logger, for its handler and level


@contextlib.contextmanager
def _probing() -> Iterator[None]:
    """Around start-up code, where a missing name means that vLLM's interface has moved."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        if "vllm" not in sys.modules:
            raise
        raise ValueError(
            f"Tensorlift's KV connector does not work with vLLM {sys.modules['vllm'].__version__}, whose interface has "
            f"changed: {error}. Upgrade Tensorlift, use vLLM 0.32 or 0.36, or run without the connector."
        ) from None


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(name)
    with _probing():
        from . import _connector, _support

        _support.check_interface(_connector.TensorliftConnector)
    return _connector.TensorliftConnector
