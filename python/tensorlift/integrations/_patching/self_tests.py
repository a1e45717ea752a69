"""Tiny loads, whose results `Probe` compares with and without a patch.

Each function writes its files into a folder that is removed afterwards. Nothing here draws a random number.
"""

import functools
import json
import struct
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .probe import in_self_test

Loads = dict[str, Callable[[], object]]

_SHAPE = (4, 6)
_FRACTIONS = [(number - 11) / 7 for number in range(24)]  # which every cast rounds
_TENSORS = {
    "kept.weight": ("F32", struct.pack("<24f", *_FRACTIONS)),
    "wide.weight": ("F32", struct.pack("<24f", *reversed(_FRACTIONS))),
    "narrow.weight": ("F16", struct.pack("<24e", *_FRACTIONS)),
    "counts": ("I64", struct.pack("<24q", *range(1000, 1024))),
}
_INDEXES = (..., 1, -1, 9, slice(1, 3), slice(2, 99), slice(None, None, 2), (slice(None), slice(2, 5)), (1, 2))


def _write(path: Path) -> str:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    data = b""
    for name, (dtype, values) in _TENSORS.items():
        header[name] = {"dtype": dtype, "shape": _SHAPE, "data_offsets": [len(data), len(data) + len(values)]}
        data += values
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return str(path)


def _describe(value: Any) -> object:
    if isinstance(value, dict):
        return type(value), getattr(value, "__dict__", None), [(name, _describe(each)) for name, each in value.items()]
    return type(value), value.dtype, value.shape, getattr(value, "requires_grad", None), value.tolist()


def safe_open(folder: Path, framework: str, backend: str) -> Loads:
    path, options = _write(folder / "model.safetensors"), {} if backend == "mmap" else {"backend": backend}

    def read(take: Callable[[Any], Any]) -> object:
        with sys.modules["safetensors"].safe_open(path, framework, **options) as file:
            try:
                return _describe(take(file))
            except Exception as error:  # an index that it refuses, or a method that it lacks
                return type(error)

    def whole() -> object:
        return [read(lambda file: {name: file.get_tensor(name) for name in file.keys()}), read(_get_tensors)]  # noqa: SIM118

    def parts() -> object:
        slices = [read(functools.partial(_get_slice, index)) for index in _INDEXES]
        return slices, whole()  # a release whose slices are left to it is served all the same

    return {"whole tensors": whole, "slices": parts}


def _get_tensors(file: Any) -> Any:
    return file.get_tensors()


def _get_slice(index: Any, file: Any) -> Any:
    return file.get_slice("wide.weight")[index]


def _add_weights(model: Any) -> None:
    import torch

    for name in ("kept", "wide", "narrow"):
        model.add_module(name, torch.nn.ParameterDict({"weight": torch.nn.Parameter(torch.zeros(_SHAPE))}))
    model.register_buffer("counts", torch.zeros(_SHAPE, dtype=torch.int64))


def _model_loads(load: Callable[..., Any], dtype_argument: str = "dtype") -> Loads:
    import torch

    def weights(**options: Any) -> object:
        with torch.device("cpu"):
            return _describe(dict(load(**options).state_dict(keep_vars=True)))

    loads = {str(each): {dtype_argument: each} for each in (torch.float16, torch.bfloat16)}
    every: dict[str, dict[str, Any]] = {"no dtype": {}, **loads, "disable_mmap": {"disable_mmap": True}}
    return {name: functools.partial(weights, **options) for name, options in every.items()}


def transformers_from_pretrained(folder: Path) -> Loads:
    import transformers

    library: Any = transformers

    class Config(library.PreTrainedConfig):  # type: ignore[misc]
        model_type = "tensorlift_self_test"

    class Model(library.PreTrainedModel):  # type: ignore[misc]
        config_class = Config
        _keep_in_fp32_modules = ("kept",)

        def __init__(self, config: Any) -> None:
            super().__init__(config)
            _add_weights(self)
            self.post_init()

    def load(**options: Any) -> Any:
        def progress_bar(factory: Any, args: Any, kwargs: Any) -> Any:
            if in_self_test():
                return library.logging.EmptyTqdm(*args, **kwargs)
            return usual(factory, args, kwargs) if usual else factory(*args, **kwargs)

        usual = None
        usual = library.logging.set_tqdm_hook(progress_bar)
        try:
            return Model.from_pretrained(folder, config=Config(), **options)
        finally:
            library.logging.set_tqdm_hook(usual)

    _write(folder / "model.safetensors")
    return _model_loads(load)


def _diffusers_model(folder: Path, *bases: type) -> tuple[Any, str]:
    def initialise(self: Any) -> None:
        sys.modules["diffusers"].ModelMixin.__init__(self)
        self.register_to_config()
        _add_weights(self)

    (folder / "config.json").write_text(json.dumps({"_class_name": "SelfTest"}))
    model = type("SelfTest", bases, {"__init__": initialise, "_keep_in_fp32_modules": ["kept"]})
    return model, _write(folder / "diffusion_pytorch_model.safetensors")


def diffusers_from_pretrained(folder: Path, dtype_argument: str) -> Loads:
    diffusers = sys.modules["diffusers"]
    model, path = _diffusers_model(folder, diffusers.ModelMixin, diffusers.ConfigMixin)
    utilities = sys.modules["diffusers.models.model_loading_utils"]
    loads = _model_loads(functools.partial(model.from_pretrained, folder), dtype_argument)
    return loads | {"load_state_dict": lambda: _describe(utilities.load_state_dict(path, disable_mmap=True))}


def diffusers_from_single_file(folder: Path, dtype_argument: str) -> Loads:
    import diffusers

    model, path = _diffusers_model(folder, diffusers.AutoencoderKL)  # only the classes that it lists have the method
    return _model_loads(functools.partial(model.from_single_file, path, config=str(folder)), dtype_argument)


def module_to(folder: Path, device: str) -> Loads:
    import torch

    def move(dtype: torch.dtype | None = None) -> object:
        with torch.device("cpu"), torch.inference_mode(False):
            values = torch.tensor([*_FRACTIONS[1:], float("nan")], dtype=torch.float32).view(_SHAPE)
            model = torch.nn.ParameterDict({"plain": values, "turned": values.t().clone(), "narrow": values.half()})
            model["tied"] = model["plain"]
            model["plain"].grad = -values
            model.register_buffer("counts", torch.arange(24))
        model.to(device, dtype)
        tensors = [*model.state_dict(keep_vars=True).values(), model["plain"].grad]
        layouts = [(type(each), each.device, each.dtype, each.stride(), each.requires_grad) for each in tensors]
        bits = [each.detach().cpu().contiguous().view(torch.uint8).tolist() for each in tensors]
        return layouts, bits, model["tied"] is model["plain"]

    return {"no dtype": move, "bfloat16": functools.partial(move, torch.bfloat16)}


def vllm_loader(folder: Path) -> Loads:
    _write(folder / "model.safetensors")
    return _vllm_weights(folder)


def vllm_pickle_loader(folder: Path) -> Loads:
    import torch

    torch.save({"a": torch.arange(6.0).view(2, 3), "b": torch.arange(4)}, folder / "pytorch_model.bin")
    return _vllm_weights(folder)


def _vllm_weights(folder: Path) -> Loads:
    from vllm.config import LoadConfig

    from .._vllm_loader import TensorliftLoader

    def weights() -> object:
        loader = TensorliftLoader(LoadConfig(device="cpu", use_tqdm_on_load=False))
        return _describe(dict(loader._get_weights_iterator(loader.Source(str(folder), None))))

    return {"names, order and values": weights}


def _saved_tensors() -> dict[str, Any]:
    import torch

    kinds = {"F32": torch.float32, "F16": torch.float16, "I64": torch.int64}
    flat = {name: torch.frombuffer(bytearray(data), dtype=kinds[dtype]) for name, (dtype, data) in _TENSORS.items()}
    return {name: each.view(_SHAPE) for name, each in flat.items()}


def torch_load(folder: Path) -> Loads:
    import torch

    def load(path: Path, **options: Any) -> object:
        return _describe(torch.load(path, map_location="cpu", weights_only=False, **options))

    tensors = _saved_tensors()
    tensors["view"] = tensors["wide.weight"].T[1:]
    torch.save(tensors, folder / "zip.pt")
    torch.save(tensors, folder / "older.pt", _use_new_zipfile_serialization=False)
    loads: Loads = {name: functools.partial(load, folder / f"{name}.pt") for name in ("zip", "older")}
    return loads | {"mapped": lambda: (load(folder / "zip.pt", mmap=True), load(folder / "zip.pt"))}


def transformers_from_pickle(folder: Path) -> Loads:
    import torch

    loads = transformers_from_pretrained(folder)
    (folder / "model.safetensors").unlink()
    torch.save(_saved_tensors(), folder / "pytorch_model.bin")
    return loads
