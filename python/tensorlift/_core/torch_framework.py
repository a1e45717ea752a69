"""PyTorch as a `Framework`."""

import contextlib
from collections.abc import Mapping

import torch

from .. import _native
from . import dtypes as _dtypes
from .framework import HostAllocator, OpenDevice
from .types import Device

_DTYPES = {name: getattr(torch, native) for name, native in _dtypes.FRAMEWORK_NAMES.items() if hasattr(torch, native)}
_SMALL_FLOATS = {dtype for name, dtype in _DTYPES.items() if name.startswith(("F4", "F8"))}
_PLAIN_DTYPES = {name: dtype for name, dtype in _DTYPES.items() if dtype not in _SMALL_FLOATS}
_CPU = torch.device("cpu")
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}

CONVERTIBLE = {_DTYPES[name]: name for name in _dtypes.CONVERTIBLE}

_MAX_SPARE_BYTES = 32 << 20

# The engine's API for each device type that it supports. ROCm builds call their devices "cuda".
APIS = {"cpu": "cpu", "cuda": "hip" if torch.version.hip else "cuda"}


def dtypes() -> Mapping[str, torch.dtype]:
    return _DTYPES


def resolve(device: Device) -> torch.device:
    """PyTorch's name for a device that is given in any form, with the index that a GPU has now."""
    if isinstance(device, int):
        device = torch.device("cuda", device) if torch.version.cuda or torch.version.hip else torch.device(device)
    elif isinstance(device, str):
        device = _best_device() if device == "auto" else _parse(device)
    elif not isinstance(device, torch.device):
        raise TypeError(f"{device!r} is no device. Give a name such as 'cuda:0', an index or a torch.device.")
    if device.type == "meta":
        raise ValueError("the meta device holds no values. Load to 'cpu' or to a GPU.")
    if device.type == "cpu":
        return _CPU
    if device.type != "cuda":
        return torch.empty(0, device=device).device
    if device.index is None:
        started = torch.cuda.is_initialized()
        return torch.device("cuda", torch.cuda.current_device() if started else 0)
    return device


def _parse(name: str) -> torch.device:
    with contextlib.suppress(RuntimeError):
        device = torch.device(name)
        if device.type not in ("hip", "vulkan"):  # PyTorch knows these words, and has no such tensors
            return device
    found = _native.find_device(name)
    usable = _torch_device(found["as"]) or _torch_device(_native.find_device(found["id"])["as"])
    if usable is None:
        raise ValueError(
            f"{name!r} is {found['name']}, which PyTorch {torch.__version__} cannot use. "
            "Choose another device, or install a PyTorch that was built for this one."
        )
    return usable


def _torch_device(labels: list[str]) -> torch.device | None:
    for label in labels:
        api, _, index = label.partition(":")
        if api == "cpu":
            return torch.device("cpu")
        if api == APIS["cuda"]:
            return torch.device("cuda", int(index))
    return None


def _best_device() -> torch.device:
    if torch.cuda.is_available():
        # Listing loads every vendor's driver, which wastes time with a single GPU.
        ranked = _native.devices()[0] if torch.cuda.device_count() > 1 else []
        return _torch_device([label for gpu in ranked for label in gpu["as"]]) or torch.device("cuda")
    for kind in ("xpu", "mps"):
        if hasattr(getattr(torch, kind, None), "is_available") and getattr(torch, kind).is_available():
            return torch.device(kind)
    return torch.device("cpu")


def host_allocator(engine: _native.Engine) -> HostAllocator:
    return _PLAIN_DTYPES, _empty_on_host, address, engine.host


def _empty_on_host(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(size=shape, dtype=dtype, device=_CPU)


def open_device(engine: _native.Engine, device: Device) -> OpenDevice:
    device = resolve(device)
    if device.type not in APIS:
        return OpenDevice(device, 0, 0)
    if device.type == "cpu":
        return OpenDevice(device, engine.host, 0)
    handle = engine.open_device(f"{APIS[device.type]}:{device.index}")
    return OpenDevice(device, handle, torch.cuda.current_stream(device).cuda_stream)


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if dtype in _SMALL_FLOATS:  # deterministic mode fills new tensors, and fails on some of these
        return torch.empty(shape, dtype=torch.uint8, device=device).view(dtype)
    return torch.empty(size=shape, dtype=dtype, device=device)


def should_reserve(device: torch.device) -> bool:
    """PyTorch's own allocator splits a cached block if it has one, and otherwise calls the driver for each tensor."""
    if device.type != "cuda" or torch.cuda.get_allocator_backend() != "native":
        return False
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    if not stats:
        return False
    # It would leave the block unused if it had other free memory, or had been told not to split large blocks.
    spare = stats["reserved_bytes"]["all"]["current"] - stats["allocated_bytes"]["all"]["current"]
    return bool(spare < _MAX_SPARE_BYTES and stats["max_split_size"] < 0)


def device_of(tensor: torch.Tensor) -> torch.device:
    return tensor.device


def dtype_of(name: str, tensor: torch.Tensor) -> str | None:
    if tensor.is_meta:
        raise ValueError(f"{name!r} is on the meta device, and has no values. Load or initialise it first.")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise ValueError(f"{name!r} is sparse or nested, and a checkpoint holds dense tensors. Make it dense first.")
    if is_wrapper(tensor):
        raise ValueError(f"{name!r} is a {type(tensor).__name__}, whose memory is not its values. Use a plain tensor.")
    if (tensor.is_cpu or tensor.is_cuda) and tensor.numel() and not tensor.untyped_storage().nbytes():
        raise ValueError(f"{name!r} has had its memory freed, as FSDP does between uses. Gather or allocate it first.")
    return _NAMES.get(tensor.dtype)


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it is a subclass that computes its values, as a DTensor or a streamed weight does."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_packed(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


address = torch.Tensor.data_ptr


def memory_of(name: str, tensor: torch.Tensor) -> tuple[torch.Tensor, tuple[int, ...]]:
    dtype_of(name, tensor)
    if tensor.is_conj() or tensor.is_neg() or tensor.is_quantized:
        raise ValueError(f"{name!r} is quantised, or lazily conjugated or negated. Use a plain tensor.")
    size = tensor.element_size()
    return tensor.detach(), tuple(stride * size for stride in tensor.stride())


def pack(tensor: torch.Tensor, to_host: bool) -> torch.Tensor:
    packed = empty(tuple(tensor.shape), tensor.dtype, torch.device("cpu") if to_host else tensor.device)
    assign(packed, tensor.detach().resolve_conj().resolve_neg())  # a copy between devices can lose a lazy sign
    return packed


def writable(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_inference():
        torch.autograd.graph.increment_version(tensor)  # so that a graph that saved the old values notices
    return tensor.detach()


def from_bytes(data: bytearray, dtype: torch.dtype) -> torch.Tensor:
    return torch.frombuffer(data, dtype=dtype)


def assign(target: torch.Tensor, values: torch.Tensor) -> None:
    if target.dtype == values.dtype and target.dtype.itemsize == 1:  # not every 8-bit type has a copy kernel
        target, values = target.view(torch.uint8), values.view(torch.uint8)
    with torch.inference_mode(target.is_inference()):
        target.copy_(values)
