"""Tensors and files for the Python tests, made and compared without Tensorlift."""

import json
import math
import os
import struct

import torch

DTYPES = [
    getattr(torch, name)
    for name in """bool uint8 int8 float8_e5m2 float8_e4m3fn float8_e8m0fnu float8_e4m3fnuz float8_e5m2fnuz int16 uint16
    float16 bfloat16 int32 uint32 float32 complex64 float64 int64 uint64 float4_e2m1fn_x2""".split()  # noqa: SIM905
    if hasattr(torch, name)
]


def noise(shape, dtype=torch.float32, seed=0):
    """Random bits, so NaNs, infinities and subnormals too."""
    generator = torch.Generator().manual_seed(seed)
    count = math.prod(shape) * dtype.itemsize
    words = torch.randint(-(2**63), 2**63 - 1, (count // 8 + 1,), dtype=torch.int64, generator=generator)
    data = words.view(torch.uint8)[:count]
    return (data & 1 if dtype == torch.bool else data.clone()).view(dtype).reshape(shape)


def every_dtype():
    return {str(dtype): noise((3, 5, 8), dtype, seed) for seed, dtype in enumerate(DTYPES)}


def copies(tensors, device="cpu"):
    """Contiguous copies, of the 8-bit types that some PyTorch releases cannot copy too."""

    def copy(tensor):
        plain = tensor.view(torch.uint8) if tensor.dtype.itemsize == 1 else tensor
        return torch.empty(tensor.shape, dtype=plain.dtype, device=device).copy_(plain).view(tensor.dtype)

    return {name: copy(tensor.detach()) for name, tensor in tensors.items()}


def bits(tensor):
    return copies({"": tensor})[""].reshape(-1).view(torch.uint8)


def assert_same(found, expected, device="cpu"):
    """Two dicts of tensors are equal bit for bit, and the first is on `device`."""
    assert found.keys() == expected.keys()
    for name, tensor in found.items():
        assert (tensor.dtype, tensor.shape) == (expected[name].dtype, expected[name].shape), name
        assert tensor.device.type == device, name
        assert not tensor.numel() or torch.equal(bits(tensor), bits(expected[name])), name


def write_raw(path, tensors):
    """Writes {name: (dtype, shape, bytes)} as safetensors, for types that no framework has. An int leaves a hole."""
    header, offset = {}, 0
    for name, (dtype, shape, data) in tensors.items():
        size = data if isinstance(data, int) else len(data)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, offset + size]}
        offset += size
    text = json.dumps(header).encode()
    with open(path, "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for _, _, data in tensors.values():
            file.seek(data, os.SEEK_CUR) if isinstance(data, int) else file.write(data)
        file.truncate()
    return path


def descriptors_under(folder):
    """The files under a folder that this process has open."""
    links = [os.path.realpath(f"/proc/self/fd/{number}") for number in os.listdir("/proc/self/fd")]
    return [link for link in links if link.startswith(os.path.realpath(folder))]
