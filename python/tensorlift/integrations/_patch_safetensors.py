"""safetensors: replaces `safe_open`, which its own `load_file` and `load_model` call too."""

from types import ModuleType
from typing import Any

from . import _choice
from ._host import Host, kept


def install(host: Host, module: ModuleType) -> None:
    if not host.is_known((0, 4), (0, 8)):
        return
    theirs = module.safe_open

    class Either(type):
        def __instancecheck__(cls, instance: object) -> bool:
            from ..safetensors import safe_open

            return isinstance(instance, theirs | safe_open)

    class safe_open(metaclass=Either):
        __doc__ = theirs.__doc__
        __wrapped__ = theirs

        def __new__(cls, filename: Any, framework: str, device: Any = "cpu", **options: Any) -> Any:
            ours = _open(filename, framework, device, options) if host.active else None
            return theirs(filename, framework, device, **options) if ours is None else ours

    host.replace_everywhere(theirs, safe_open)


def _open(filename: Any, framework: str, device: Any, options: dict[str, Any]) -> Any:
    from ..safetensors import _open  # not at the top: importing it imports safetensors, which calls `install`

    if framework not in _open.FRAMEWORKS:
        kept[f"tensors for {framework}"] += 1
        return None
    reader = _choice.open_file(filename)
    if reader is None:
        return None
    if device in ("cpu", None) and options.get("backend", "mmap") == "mmap" and not _choice.reads_for_cpu(reader):
        kept[_choice.ONLY_MAPPED] += 1
        return None
    return _open.safe_open(reader, framework, device, **options)
