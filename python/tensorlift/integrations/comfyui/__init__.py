"""ComfyUI: faster files for its own loaders, streaming for models that do not fit, and the node pack."""

__all__ = ["nodes"]

import functools
import logging
import os
import sys
from types import ModuleType

from .._patching.host import Host

_MODES = ("auto", "on", "off")


def install(host: Host, module: ModuleType) -> None:
    """Runs when `comfy.sd` has been imported, and when any module named `server` has."""
    if module.__name__ == "server":
        if "comfy.sd" in sys.modules and hasattr(module, "PromptServer"):
            from . import _prompts

            _prompts.install_when_started(host, module.PromptServer)
        return
    vars(sys.modules["comfy"])["sd"] = module  # under a launcher, the import has yet to do this
    from . import _features, _files, _loaders

    _features.check_signatures()
    if _features.FILES not in _features.failures:
        _files.install(host)
    # The mode is read later: under a launcher, the pack has not yet set the variables that it was installed with.
    _loaders.install(host, functools.cache(_mode))


def nodes() -> tuple[dict[str, type], dict[str, str]]:
    """What the pack gives ComfyUI: the nodes and their titles. A node whose feature is off says so when it runs."""
    from ... import patch

    patch()
    from . import _prompts
    from ._nodes import TITLES

    _prompts.install()
    for node in TITLES:
        _prompts.reload_when_changed(node)
    return {node.__name__: node for node in TITLES}, {node.__name__: title for node, title in TITLES.items()}


def _mode() -> str:
    """When the stock loaders stream."""
    mode = os.environ.get("TENSORLIFT_COMFYUI_STREAM") or "auto"
    if mode not in _MODES:
        logging.warning(f"Tensorlift: TENSORLIFT_COMFYUI_STREAM is {mode!r}, and counts as off. Use auto, on or off.")
        return "off"
    return mode
