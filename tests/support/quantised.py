"""Random GGUF blocks, their values according to the gguf package, and files that hold them."""

import gguf
import numpy as np
import torch

GGUF_TYPES = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS")


def gguf_values(blocks, kind):
    with np.errstate(all="ignore"):  # as one row, since the package loops over rows in Python
        values = gguf.quants.dequantize(blocks.numpy().reshape(1, -1), gguf.GGMLQuantizationType[kind])
    return torch.from_numpy(values).view(*blocks.shape[:-1], -1)


def random_blocks(kind, shape, largest=60000.0, seed=0):
    """Random bytes in every field, drawn again for each block that has a value above `largest` or none at all."""
    elements, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    generator = torch.Generator().manual_seed(seed)
    blocks = torch.empty(int(np.prod(shape)) // elements, size, dtype=torch.uint8)
    again = torch.arange(len(blocks))
    while len(again):
        blocks[again] = torch.randint(256, (len(again), size), dtype=torch.uint8, generator=generator)
        again = again[~(gguf_values(blocks[again], kind).abs() <= largest).all(dim=1)]
    return blocks.view(*shape[:-1], -1)


def write_gguf(path, tensors, shapes=None, architecture="test", metadata=None, **splitting):
    """A tensor is a PyTorch tensor, or a pair of blocks and their type. `shapes` are recorded as ComfyUI does."""
    writer = gguf.GGUFWriter(path, architecture, **splitting)
    for key, value in (metadata or {}).items():
        key = key if key.startswith("tokenizer.") else f"{architecture}.{key}"
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, shape in (shapes or {}).items():
        writer.add_array(f"comfy.gguf.orig_shape.{name}", list(shape))
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data.detach().numpy(), raw_dtype=kind and gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
