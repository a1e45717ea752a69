"""Streams a transformers model, a diffusers model or a diffusers pipeline, given its name, its folder or its file."""

import contextlib
import itertools
import os
import pathlib
import tempfile
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from ..._core.checkpoint import Checkpoint
from ..._core.types import Path
from ..._core.weight_files import weight_files
from ..._io.matching import format_names
from ..._io.transforms.packed import check_method
from ..._io.transforms.scaling import settings_of, side_configs
from ..._native import Error, redacted
from ..transforms import lazy
from . import build_diffusers, build_transformers, gguf_config, in_memory, single_file
from .repository import HUB_ARGUMENTS, Options, Repository

if TYPE_CHECKING:
    from ..streamer import Streamer

_PLACEMENT_ARGUMENTS = (
    "device_map", "max_memory", "offload_folder", "quantization_config", "state_dict",
    "tp_plan", "tp_size", "device_mesh", "distributed_config", "parallel_config",
)  # fmt: skip


def _options(arguments: dict[str, Any], given: dict[str, Any]) -> Options:
    if refused := [key for key in _PLACEMENT_ARGUMENTS if arguments.pop(key, None) is not None]:
        raise TypeError(
            f"{format_names(refused)} cannot be streamed. Give device=, vram= and ram=, and weights as source=."
        )
    dtype, older = arguments.pop("dtype", None), arguments.pop("torch_dtype", None)
    model_class = arguments.pop("model_class", None)
    return Options(**given, dtype=older if dtype is None else dtype, model_class=model_class, arguments=arguments)


def stream_pretrained(name: Path, streamer: "Streamer", arguments: dict[str, Any], **given: Any) -> Any:
    """What `from_pretrained` or `from_single_file` returns, with its weights streamed."""
    name = os.fsdecode(name)
    if (file := arguments.pop("gguf_file", None)) is not None:
        name = os.fspath(file) if os.path.isfile(file) else Repository.parse(name, arguments).gguf(os.fspath(file))
    is_named = isinstance(arguments.get("config"), str | os.PathLike | Mapping)
    if single_file.is_gguf(name) and not is_named and not hasattr(arguments.get("model_class"), "from_single_file"):
        return _gguf(name, streamer, _options(arguments, given))
    if single_file.is_file(name) and (arguments.get("model_class") or arguments.get("config")):
        if type(arguments.get("quantization_config")).__name__ == "GGUFQuantizationConfig":
            compute_dtype = arguments.pop("quantization_config").compute_dtype
            arguments["dtype"] = arguments.get("dtype") or arguments.get("torch_dtype") or compute_dtype
        return _single_file(name, streamer, _options(arguments, given))
    options = _options(arguments, given)
    return _named(Repository.parse(name, arguments), streamer, options)


def _named(repository: Repository, streamer: "Streamer", options: Options) -> Any:
    """A pipeline's `source` is by component."""
    config = repository.json("config.json")
    is_model = config is not None and ("model_type" in config or "_class_name" in config)
    index = None if is_model else repository.json("model_index.json")
    if index is not None:
        return _pipeline(repository, index, streamer, options)
    if config is None:
        _refuse_adapter(repository, {})
        folder = pathlib.Path(repository.name, repository.subfolder)
        if options.source is None and any(folder.glob("*.gguf")):
            return _gguf(str(folder), streamer, options)
        raise FileNotFoundError(
            f"found no config.json or model_index.json in {os.path.join(repository.name, repository.subfolder)!r}. "
            "Check the name, subfolder= and, for the hub, the connection. Name a GGUF file with gguf_file=."
        )
    if isinstance(options.source, Mapping):
        raise TypeError(f"{repository.name!r} is one model, not a pipeline. Give it one source=.")
    return _model(repository, config, streamer, options)


def _gguf(source: str, streamer: "Streamer", options: Options) -> torch.nn.Module:
    """A transformers model from a file of llama.cpp's, whose metadata is the configuration."""
    if options.source is not None:
        raise TypeError("a GGUF file is its own source. Leave source= out.")
    arguments = dict(options.arguments)
    if refused := [key for key in (*HUB_ARGUMENTS, "subfolder") if arguments.pop(key, None)]:
        raise TypeError(f"{format_names(refused)} goes with a repository. Name that, and the file as gguf_file=.")
    with Checkpoint(source, variant=options.variant, cache=options.cache) as checkpoint, torch.inference_mode(False):
        arguments["config"] = arguments.get("config") or gguf_config.read_config(checkpoint)
        options = options._replace(source=source, arguments=arguments)
        file, state = Repository(redacted(source), "", {}, is_file=True), lazy.state_dict(checkpoint, options.rename)
        model = build_transformers.build(file, options, checkpoint, state)
        return streamer._add(model, checkpoint, lazy.take_transforms(model, checkpoint), type(model).__name__)


def _model(repository: Repository, config: dict[str, Any], streamer: "Streamer", options: Options) -> torch.nn.Module:
    with contextlib.ExitStack() as files, torch.inference_mode(False):
        model, checkpoint = _lazy_model(repository, config, options, files)
        transforms = lazy.take_transforms(model, checkpoint)
        return streamer._add(model, checkpoint, transforms, repository.subfolder or type(model).__name__)


def _lazy_model(
    repository: Repository, config: dict[str, Any], options: Options, files: contextlib.ExitStack
) -> tuple[torch.nn.Module, Checkpoint]:
    if settings := settings_of(config):
        check_method(repr(repository.name), settings)
    builder = build_diffusers if "_class_name" in config else build_transformers
    if builder is build_transformers and options.source is None:
        _refuse_adapter(repository, config)
    checkpoint = files.enter_context(_open(repository, builder.WEIGHTS, options))
    configs = itertools.chain([options.arguments.get("config"), config], side_configs(repository.json))
    state = lazy.state_dict(checkpoint, options.rename, configs)
    return builder.build(repository, options, checkpoint, state), checkpoint


def _single_file(file: str, streamer: "Streamer", options: Options) -> Any:
    arguments = options.arguments
    if options.source is not None:
        raise TypeError("a single file is its own source. Leave source= out, and pass other components by name.")
    if "://" in file and arguments.get("revision") is not None:
        raise TypeError("revision= does not apply to a URL. Put the revision in the URL.")
    if not hasattr(options.model_class, "from_single_file"):
        if not isinstance(arguments.get("config"), str | os.PathLike):
            raise TypeError("this class has no from_single_file. Give its folder or its name on the hub as config=.")
        rest = {key: value for key, value in arguments.items() if key != "config"}
        repository = Repository.parse(os.fspath(arguments["config"]), rest)
        found = None if options.model_class else build_diffusers.saved_class(repository)
        if not hasattr(found, "from_single_file"):
            return _named(repository, streamer, options._replace(source=file, arguments=rest))
        options = options._replace(model_class=found)
    with (
        Checkpoint(file, cache=options.cache) as checkpoint,
        contextlib.ExitStack() as undo,
        torch.inference_mode(False),
    ):
        built = single_file.build(checkpoint, options)
        for name, model in single_file.models_of(built).items():
            if single_file.is_lazy(model):
                streamer._add(model, checkpoint, lazy.take_transforms(model, checkpoint), name or type(model).__name__)
                undo.callback(streamer.remove, model)
            elif name not in arguments:  # diffusers took it from the configuration's folder
                model.to(streamer.device)
        undo.pop_all()
    return built


def stream_pipeline(pipeline: Any, streamer: "Streamer", arguments: dict[str, Any], **given: Any) -> Any:
    """Streams the models of a pipeline that is loaded already, in place."""
    options = _options(arguments, given)
    refused = [key for key in ("dtype", "model_class", "rename") if getattr(options, key) is not None]
    if refused := refused + [key for key in arguments if key not in ("config", *HUB_ARGUMENTS)]:
        raise TypeError(f"{format_names(refused)} cannot change a pipeline that is loaded. Stream it by its name.")
    models = {name: model for name, model in single_file.models_of(pipeline).items() if not _is_streamed(model)}
    for name, model in models.items():
        if any(hasattr(each, "_hf_hook") for each in model.modules()):
            raise Error(f"accelerate offloads {name!r} already. Call the pipeline's remove_all_hooks() first.")
    sources = options.source if isinstance(options.source, Mapping) else {}
    if sources.keys() - models.keys():
        raise TypeError(f"a pipeline's source= maps some of {format_names(list(models))} to their weights.")
    whole = None if options.source is None or isinstance(options.source, Mapping) else os.fsdecode(options.source)
    with contextlib.ExitStack() as files, contextlib.ExitStack() as undo, torch.inference_mode(False):
        in_file = {}
        if whole and single_file.is_file(whole):
            file = files.enter_context(Checkpoint(whole, cache=options.cache))
            dtype = in_memory.main_dtype(torch.nn.ModuleDict(models))
            twin = single_file.build(file, options._replace(model_class=type(pipeline), dtype=dtype))
            in_file = {name: each for name, each in single_file.models_of(twin).items() if single_file.is_lazy(each)}
            whole = None
        plans = {}
        for name, model in models.items():
            if name in in_file:
                stored, checkpoint = in_file[name], file
            elif hasattr(model, "from_pretrained") and sources.get(name, ...) is not None:
                own = options._replace(source=sources.get(name))
                stored, checkpoint = _stored_component(pipeline, name, model, own, files, whole)
            else:
                continue
            plans[name] = checkpoint, in_memory.match_weights(name, model, stored)
        for name, plan in plans.items():
            in_memory.add(streamer, name, models[name], *plan, undo)
        for name in models.keys() - plans.keys():
            models[name].to(streamer.device)
        undo.pop_all()
    return pipeline


def _is_streamed(model: torch.nn.Module) -> bool:
    from ..streamer import Streamer

    with contextlib.suppress(ValueError):
        return Streamer.of(model) is not None
    return False


def _stored_component(
    pipeline: Any, name: str, model: Any, options: Options, files: contextlib.ExitStack, whole: str | None
) -> tuple[torch.nn.Module, Checkpoint]:
    """A component as its folder gives it, around lazy tensors. `whole` is a pipeline's folder to take it from."""
    hub = {key: value for key, value in options.arguments.items() if key in HUB_ARGUMENTS}
    part = Repository.parse(whole, hub).inside(name) if whole else _origin(pipeline, name, model, hub)
    if part is None:
        if options.source is None:
            raise Error(
                f"cannot find the folder that {name!r} came from. Give its weights in source=, "
                f"or keep it in memory with source={{{name!r}: None}}."
            )
        part = Repository(files.enter_context(tempfile.TemporaryDirectory()), "", {})
        (model.save_config if hasattr(model, "save_config") else model.config.save_pretrained)(part.name)
    options = options._replace(model_class=type(model), dtype=in_memory.main_dtype(model), strict=False, arguments={})
    own = _with_variant(part, options)
    if own.variant is None and own.source is None and not part.is_remote and not part.has_weights(_stem(own), None):
        tried = (_with_variant(part, options._replace(variant=variant)) for variant in ("fp16", "bf16"))
        own = next((each for each in tried if each.variant), own)  # a model does not record its variant
    return _lazy_model(part, part.json("config.json") or {}, own, files)


def _origin(pipeline: Any, name: str, model: Any, hub: dict[str, Any]) -> Repository | None:
    """A model records the name that it was loaded by, but not always the subfolder."""
    own, outer = (getattr(getattr(each, "config", None), "_name_or_path", None) for each in (model, pipeline))
    for place, subfolder in ((own, name), (own, ""), (outer, name)):
        with contextlib.suppress(Error, FileNotFoundError):
            part = Repository.parse(os.fspath(place or ""), {"local_files_only": True} | hub).inside(subfolder)
            if part.json("config.json") is not None:
                return part
    return None


def _refuse_adapter(repository: Repository, config: dict[str, Any]) -> None:
    """transformers would load the adapter too."""
    if (adapter := repository.json("adapter_config.json")) is not None:
        base = "this model's own weights as source=" if config else repr(adapter.get("base_model_name_or_path"))
        raise Error(f"{repository.name!r} holds a PEFT adapter. Stream {base}, and then call load_adapter.")


def _open(repository: Repository, stem: str, options: Options) -> Checkpoint:
    if options.source is not None:
        return Checkpoint(options.source, variant=options.variant, cache=options.cache)
    source = repository.weights(stem, options.variant)
    if source is None:
        raise FileNotFoundError(
            f"found no {' or '.join(weight_files(stem, options.variant))} in "
            f"{os.path.join(repository.name, repository.subfolder)!r}. Give the weights as source=."
        )
    return Checkpoint(source, variant=options.variant if repository.is_remote else None, cache=options.cache)


def _pipeline(repository: Repository, index: dict[str, Any], streamer: "Streamer", options: Options) -> Any:
    """Streams the components that are models, and has diffusers load the rest and put them together."""
    sources, dtype, arguments = options.source or {}, options.dtype, options.arguments
    classes = {name: found for name, found in build_diffusers.components(index).items() if name not in arguments}
    if not isinstance(sources, Mapping) or sources.keys() - classes.keys():
        raise TypeError(f"a pipeline's source= maps some of {format_names(list(classes))} to their weights.")
    if options.rename is not None or (repository.subfolder and not os.path.isdir(repository.name)):
        raise Error("rename= and subfolder= are for one model. Stream it first, and pass it by its component's name.")
    with contextlib.ExitStack() as undo:
        streamed = {}
        for name, model_class in classes.items():
            part = repository.inside(name)
            own_dtype = dtype.get(name, dtype.get("default", torch.float32)) if isinstance(dtype, dict) else dtype
            own = options._replace(source=sources.get(name), model_class=model_class, dtype=own_dtype, arguments={})
            streamed[name] = _model(part, part.json("config.json") or {}, streamer, _with_variant(part, own))
            undo.callback(streamer.remove, streamed[name])
        pipeline = build_diffusers.assemble(repository, index, options.model_class, dtype, streamed | arguments)
        for name, component in pipeline.components.items():
            if isinstance(component, torch.nn.Module) and name not in streamed and name not in arguments:
                component.to(streamer.device)
        undo.pop_all()
    return pipeline


def _with_variant(part: Repository, options: Options) -> Options:
    """As in diffusers, a component that lacks the variant gives its plain weights."""
    stem = _stem(options)
    has_variant = options.variant is not None and options.source is None and part.has_weights(stem, options.variant)
    return options if has_variant else options._replace(variant=None)


def _stem(options: Options) -> str:
    return build_transformers.WEIGHTS if hasattr(options.model_class, "config_class") else build_diffusers.WEIGHTS
