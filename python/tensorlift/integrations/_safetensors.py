"""safetensors: replaces `safe_open`, which its own `load_file` and `load_model` call too."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._internal import FRAMEWORKS
from ._patching import fallback as _fallback
from ._patching.fallback import fallbacks
from ._patching.host import Host, bypass_safe_open
from ._patching.probe import Probe


def install(host: Host, module: ModuleType) -> None:
    original = module.safe_open

    @functools.cache
    def probe(framework: str, backend: str) -> Probe:
        return Probe(host, f"safe_open for {framework} with {backend}", "safe_open", framework, backend)

    class AnyHandle(type):
        def __instancecheck__(cls, instance: object) -> bool:
            from ..safetensors import safe_open
            from ._patching.handle import Handle

            return isinstance(instance, original | safe_open | Handle)

    class safe_open(metaclass=AnyHandle):
        __doc__ = original.__doc__
        __wrapped__ = original

        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            if not host.active or bypass_safe_open.get():
                return original(*args, **kwargs)
            if _fallback.is_only_mapped(args, kwargs):
                handle = original(*args, **kwargs)
                fallbacks[_fallback.ONLY_MAPPED] += 1
                return handle
            open_unpatched = functools.partial(original, *args, **kwargs)
            patched = _fallback.with_fallback(lambda: _open(original, probe, *args, **kwargs), open_unpatched)
            return open_unpatched() if patched is None else patched

    host.replace_everywhere(original, safe_open)


def _open(
    original: Any,
    probe: Callable[[str, str], Probe],
    /,
    filename: Any,
    framework: str,
    device: Any = "cpu",
    **options: Any,
) -> Any:
    # Not at the top: importing it imports safetensors, which calls `install`.
    from ._patching.handle import Handle

    if framework not in FRAMEWORKS:
        fallbacks[f"tensors for {framework}"] += 1
        return None
    reader = _fallback.open_file(filename)
    if reader is None:
        return None
    backend = options.get("backend", "mmap")
    if device in ("cpu", None) and backend == "mmap" and not _fallback.reads_for_cpu(reader):
        fallbacks[_fallback.ONLY_MAPPED] += 1
        return None
    handle = original(filename, framework, device, **options)
    if not _fallback.passes(probe(FRAMEWORKS[framework], backend)):
        return handle
    reader.check_unchanged()
    return Handle(handle, reader, framework, device, **options)
