"""What loading and saving need from a tensor library. `torch_framework` and `numpy_framework` provide it."""

import functools
import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, TypeAlias

from .. import _native

FRAMEWORKS = {"pt": "pt", "torch": "pt", "pytorch": "pt", "np": "np", "numpy": "np"}
_MODULES = {"pt": ".torch_framework", "np": ".numpy_framework"}


class OpenDevice(NamedTuple):
    """A device and its current stream, valid during one call."""

    device: Any  # as the framework names it
    handle: int  # the engine's, or 0 if only the framework can copy to it
    stream: int


HostAllocator: TypeAlias = tuple[dict[str, Any], Callable[[tuple[int, ...], Any], Any], Callable[[Any], int], int]
"""How the extension makes tensors on the CPU: the dtypes that need no care, `empty`, `address`, and the device."""


class Framework(Protocol):
    def host_allocator(self, engine: _native.Engine) -> HostAllocator: ...

    def dtypes(self) -> Mapping[str, Any]:
        """The framework's dtypes, by the formats' names. An F4 element holds two values."""

    def open_device(self, engine: _native.Engine, device: Any) -> OpenDevice:
        """Opens a device, given in any form."""

    def empty(self, shape: tuple[int, ...], dtype: Any, device: Any) -> Any: ...

    def should_reserve(self, device: Any) -> bool:
        """Whether allocating and dropping the bytes of several tensors at once makes their own allocation cheaper."""

    def device_of(self, tensor: Any) -> Any: ...

    def dtype_of(self, name: str, tensor: Any) -> str | None:
        """The format's name for a tensor's type, if it has one. Refuses a tensor that holds no plain values."""

    def is_packed(self, tensor: Any) -> bool:
        """Whether a tensor's memory has the layout of a stored tensor."""

    def address(self, tensor: Any) -> int: ...

    def memory_of(self, name: str, tensor: Any) -> tuple[Any, tuple[int, ...]]:
        """Another view of a tensor, and its strides in bytes. Refuses a tensor whose memory is not its values."""

    def pack(self, tensor: Any, to_host: bool) -> Any:
        """A packed tensor with the same values."""

    def writable(self, tensor: Any) -> Any:
        """Declares that a tensor is about to change, and returns a view of it to assign to."""

    def from_bytes(self, data: bytearray, dtype: Any) -> Any: ...

    def assign(self, target: Any, values: Any) -> None: ...


class OpenDevices(dict[Any, OpenDevice]):
    """Opens each device when it is first looked up."""

    def __init__(self, framework: Framework, engine: _native.Engine) -> None:
        self._framework, self._engine = framework, engine

    def __missing__(self, device: Any) -> OpenDevice:
        return self.setdefault(device, self._framework.open_device(self._engine, device))


@functools.cache
def by_name(name: str) -> Framework:
    if name not in FRAMEWORKS:
        raise ValueError(f"there is no framework {name!r}. Choose 'pt' for PyTorch or 'np' for NumPy.")
    try:
        return importlib.import_module(_MODULES[FRAMEWORKS[name]], __package__)
    except ModuleNotFoundError as error:
        advice = "Install it, or choose the other of framework='pt' and framework='np'."
        raise ModuleNotFoundError(f"{error}. {advice}", name=error.name) from error


def of_tensor(name: str, tensor: object) -> Framework:
    """The framework that a tensor belongs to. It imports none, since a tensor's own is already loaded."""
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch and isinstance(tensor, torch.Tensor):
        return by_name("pt")
    if numpy and isinstance(tensor, numpy.ndarray | numpy.generic):
        return by_name("np")
    raise TypeError(f"{name!r} is a {type(tensor).__name__}. Give a PyTorch tensor or a NumPy array.")
