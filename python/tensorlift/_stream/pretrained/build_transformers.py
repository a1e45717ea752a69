"""Has transformers' own `from_pretrained` build a model around lazy tensors."""

import copy
from typing import Any

import torch

from ..._core.checkpoint import Checkpoint
from ..._io import linear_experts
from ..._io import matching as _matching
from ..._io.conversion import merge_linear_experts, restore_axes
from ..._io.matching import Strictness
from ..._io.transforms.lazy import LazyTensor
from ..._io.transforms.stored import for_conv1d
from ..._native import Error
from . import gguf_weights
from .repository import Options, Repository

WEIGHTS = "model"


def build(repository: Repository, options: Options, checkpoint: Checkpoint, state: dict[str, Any]) -> torch.nn.Module:
    """The `config` argument may also be a dict, as a config.json holds it."""
    import transformers

    if not hasattr(transformers.PreTrainedModel, "_finalize_model_loading"):
        raise Error(f"streaming by name needs transformers 5, and this is {transformers.__version__}. Upgrade it.")
    model_class, config, arguments = _configure(transformers, repository, options.model_class, dict(options.arguments))
    packed = {name: each.leaf.stored for name, each in state.items() if each.leaf.stored.packing}
    if packed or checkpoint.format == "gguf" or linear_experts.prefixes(state):
        with torch.device("meta"):
            outline = model_class(copy.deepcopy(config))
        state = state | {name: LazyTensor.of(checkpoint, each) for name, each in for_conv1d(outline, packed).items()}
        if not packed and any(name.startswith(("blk.", "enc.blk.")) for name in state):
            state = gguf_weights.convert(outline, checkpoint, state)
        state = restore_axes(merge_linear_experts(outline, state), _matching.slots_of(outline))
    names, dtype = options.names, options.dtype
    load = _checking(model_class, names).from_pretrained
    model, found = load(None, config=config, state_dict=state, dtype=dtype, output_loading_info=True, **arguments)
    names.check(sorted(found["missing_keys"]), sorted(found["unexpected_keys"]))
    model.name_or_path = model.config.name_or_path = repository.name
    if model.can_generate() and arguments.get("generation_config") is None:
        model.generation_config = _generation_config(transformers.GenerationConfig, repository, config)
    return model  # type: ignore[no-any-return]


def _configure(
    transformers: Any, repository: Repository, model_class: Any, arguments: dict[str, Any]
) -> tuple[Any, Any, dict[str, Any]]:
    """The class, its configuration, and the arguments that are not settings of that."""
    trust = {"trust_remote_code": arguments.pop("trust_remote_code", None)}
    config = copy.deepcopy(arguments.pop("config", None))
    if not isinstance(config, transformers.PreTrainedConfig):  # None, its settings, or where to find it
        own = getattr(model_class, "config_class", None)
        load, more = (own.from_pretrained, {}) if own else (transformers.AutoConfig.from_pretrained, trust)
        if isinstance(config, dict):
            load = (own or transformers.CONFIG_MAPPING[config["model_type"]]).from_dict
        config, unused = load(
            config or repository.name, return_unused_kwargs=True, **repository.arguments, **more, **arguments
        )
        arguments = {key: value for key, value in arguments.items() if key in unused or key.endswith("_implementation")}
    for each in (config, config.get_text_config(decoder=True)):
        vars(each).pop("quantization_config", None)  # its weights arrive dequantised
    model_class = model_class or _default_class(transformers, config)
    if not issubclass(model_class, transformers.PreTrainedModel):  # an Auto class
        with torch.device("meta"):
            model_class = type(model_class.from_config(config, **trust))
        config = config if isinstance(config, model_class.config_class) else config.get_text_config()
    return model_class, config, arguments


def _default_class(transformers: Any, config: Any) -> Any:
    """The one that the checkpoint was saved from."""
    saved = next(iter(config.architectures or ()), "AutoModel")
    remote = [auto for auto, code in getattr(config, "auto_map", {}).items() if str(code).endswith(f".{saved}")]
    for name in (saved, *reversed(remote)):
        found = getattr(transformers, name, None)
        if isinstance(found, type) and (
            name.startswith("AutoModel") or issubclass(found, transformers.PreTrainedModel)
        ):
            return found
    raise Error(f"transformers has no model named {saved!r}. Give its class, or an AutoModel class, as model_class=.")


def _checking(model_class: Any, names: Strictness) -> Any:
    """A subclass that raises before transformers fills every missing weight with random values, in RAM."""

    def finalize(model: Any, load_config: Any, found: Any) -> Any:
        for name, cause in found.conversion_errors.items():
            raise Error(f"transformers cannot make {name!r} from the checkpoint: {cause}")
        _matching.check_shapes(sorted(found.mismatched_keys))
        tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        names.check(*_matching.without_ignored(model, sorted(found.missing_keys - tied), sorted(found.unexpected_keys)))
        return model_class._finalize_model_loading(model, load_config, found)

    members = {
        "__module__": model_class.__module__,
        "__new__": lambda _, *args, **kwargs: model_class(*args, **kwargs),
        "_finalize_model_loading": staticmethod(finalize),
    }
    return type(model_class)(model_class.__name__, (model_class,), members)


def _generation_config(kind: Any, repository: Repository, config: Any) -> Any:
    if repository.is_file:
        return kind.from_model_config(config)
    if repository.json("generation_config.json") is not None:
        return kind.from_pretrained(repository.name, **repository.arguments)
    return kind.from_pretrained(repository.name, "config.json", _from_model_config=True, **repository.arguments)
