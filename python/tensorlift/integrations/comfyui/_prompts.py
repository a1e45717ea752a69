"""What happens when a prompt is queued: its models are prefetched, and its loaders learn to notice a changed file."""

import contextlib
import functools
import graphlib
import math
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ... import Error
from .._patching.host import Host
from . import _features, _files

# A node that returns one of these runs its models. Any other passes them on, as a LoRA loader or a guider does.
_RESULTS = {"CONDITIONING", "LATENT", "IMAGE", "MASK", "AUDIO", "VIDEO", "STRING"}

# Where to look first, since a name may be in several folders.
_FOLDERS = {"unet": "diffusion_models", "ckpt": "checkpoints", "clip": "text_encoders", "lora": "loras", "vae": "vae"}


def install() -> None:
    server = getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)
    if server is None or hasattr(server, "tensorlift_handler"):
        return  # a script that imports ComfyUI has no queue
    try:
        server.tensorlift_handler = _Handler(server, sys.modules["nodes"].NODE_CLASS_MAPPINGS)
        server.add_on_prompt_handler(server.tensorlift_handler)
    except (AttributeError, KeyError, TypeError) as error:
        _features.turn_off(_features.PROMPTS, f"{type(error).__name__}: {error}")


def install_when_started(host: Host, server: type) -> None:
    """Under a launcher there is no pack to call `install`."""

    def wrap(original: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(original)
        def __init__(*arguments: Any, **options: Any) -> None:
            original(*arguments, **options)
            install()

        return __init__

    host.wrap_method(server, "__init__", wrap)
    install()  # it may have started


def reload_when_changed(node: Any) -> None:
    """ComfyUI reruns a node, and all after it, when `IS_CHANGED` does. This one only does for a streamed file."""
    loads_models = any(kind in ("MODEL", "CLIP") for kind in node.RETURN_TYPES)
    if loads_models and not hasattr(node, "IS_CHANGED"):
        node.IS_CHANGED = classmethod(lambda _, **inputs: sum(_files.changes(name) for _, name in _names(inputs)))


class _Handler:
    def __init__(self, server: Any, classes: Mapping[str, Any]) -> None:
        self._server, self._classes = server, classes
        self._lock = threading.Lock()
        self._queued: dict[str, int] = {}  # the sizes of the files wanted since the queue was last empty
        self._recent: dict[object, int] = {}  # and of those that should still be cached, oldest first

    def __call__(self, request: Any) -> Any:
        """On the server's event loop, which must not wait for storage. A wrong prompt is ComfyUI's to report."""
        with contextlib.suppress(AttributeError, KeyError, TypeError, graphlib.CycleError):
            prompt = request["prompt"]
            for node in prompt.values():
                if any(_names(node["inputs"])):
                    reload_when_changed(self._classes[node["class_type"]])
            work = in_order_of_use(prompt, self._classes), not self._server.prompt_queue.get_tasks_remaining()
            _files.read_whole.clear()
            threading.Thread(target=self._prefetch, args=work, name="tensorlift prefetch", daemon=True).start()
        return request

    def _prefetch(self, names: list[tuple[str, str]], was_idle: bool) -> None:
        """One file at a time, in up to half of the RAM, or the last would evict the first."""
        with self._lock:
            room = _files.total_ram() // 2
            if was_idle:
                self._queued.clear()
                _files.opened_ahead.clear()
            for path in filter(None, (_find(*each) for each in names)):
                with contextlib.suppress(Error, OSError):  # the loader will say why
                    file = path, (size := os.path.getsize(path)), os.path.getmtime(path)
                    if path in self._queued or sum(self._queued.values()) + size > room:
                        continue
                    self._queued[path] = size
                    if self._recent.pop(file, None) is None:
                        _files.fetch_ahead(path)
                    self._recent[file] = size
                    while sum(self._recent.values()) > room:
                        del self._recent[next(iter(self._recent))]


def in_order_of_use(prompt: Mapping[str, Any], classes: Mapping[str, Any]) -> list[tuple[str, str]]:
    """The inputs that name a model file, each with that name. Nodes that lead to no output are left out."""
    links = {
        number: [value[0] for value in node["inputs"].values() if isinstance(value, list) and _is_link(value, prompt)]
        for number, node in prompt.items()
    }
    order = list(graphlib.TopologicalSorter(links).static_order())
    first_use: dict[str, float] = {}
    for position, number in reversed(list(enumerate(order))):
        kind = classes[prompt[number]["class_type"]]
        runs = number in first_use and any(str(each) in _RESULTS for each in kind.RETURN_TYPES)
        if runs or getattr(kind, "OUTPUT_NODE", False):
            first_use[number] = position
        for source in links[number] if number in first_use else ():
            first_use[source] = min(first_use.get(source, math.inf), first_use[number])
    used = sorted((number for number in order if number in first_use), key=first_use.__getitem__)
    return [each for number in used for each in _names(prompt[number]["inputs"])]


def _is_link(value: list[Any], prompt: Mapping[str, Any]) -> bool:
    return len(value) == 2 and isinstance(value[0], str) and value[0] in prompt


def _names(inputs: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    texts = ((key, name) for key, name in inputs.items() if isinstance(name, str))
    return ((key, name) for key, name in texts if name.lower().endswith(_files.EXTENSIONS))


def _find(key: str, name: str) -> str | None:
    """Only within ComfyUI's model folders."""
    import folder_paths

    folders = [_FOLDERS.get(key.partition("_")[0], ""), *folder_paths.folder_names_and_paths]
    return next(filter(None, (folder_paths.get_full_path(folder, name) for folder in folders)), None)
