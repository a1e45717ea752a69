"""Where a pretrained model's files are: in a folder or on the hub."""

import contextlib
import os
import pathlib
import posixpath
import re
import urllib.parse
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from ..._core.types import Path, Rename
from ..._core.weight_files import weight_files
from ..._io.matching import Strictness
from ..._io.transforms.scaling import parse_json
from ..._native import Error, parse_hub_url, redacted

HUB_ARGUMENTS = ("revision", "token", "cache_dir", "local_files_only", "force_download")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_DOWNLOADS = 8


class Repository(NamedTuple):
    name: str
    """A folder, or the hub's org/name."""
    subfolder: str
    hub: dict[str, Any]
    """Arguments that huggingface_hub and both libraries take."""
    is_remote: bool = False
    """The weights are read from the hub itself, not from its cache on this machine."""
    is_file: bool = False
    """`name` is a GGUF file, which needs no other."""

    @classmethod
    def parse(cls, name: str, arguments: dict[str, Any]) -> "Repository":
        """Removes the arguments that it uses from `arguments`."""
        subfolder = arguments.pop("subfolder", None) or ""
        hub = {key: value for key in HUB_ARGUMENTS if (value := arguments.pop(key, None)) is not None}
        if name.startswith("hf://"):
            with contextlib.suppress(Error, ValueError):
                kind, owner, repository, revision, path = parse_hub_url(name)
                if kind == "models":
                    hub |= {"revision": revision} if f"{owner}/{repository}@" in name else {}
                    return cls(f"{owner}/{repository}", _joined(path, subfolder), hub, is_remote=True)
            raise Error(
                "the URL names no model repository. Write hf://ORG/REPO[@REVISION][/FOLDER]; weights that are "
                "elsewhere go in source=."
            )
        if os.path.isdir(name) or (_HUB_NAME.fullmatch(name) and not os.path.exists(name)):
            return cls(name, subfolder, hub)
        if os.path.exists(name) or "://" in name:
            raise Error(
                "this file or URL gives only weights. Name the model first, by its folder or its name on the hub, "
                "and give the weights as source=. Or give model_class= or config=, as for from_single_file."
            )
        raise FileNotFoundError(
            redacted(f"{name!r} is no folder, and no name of a model on the hub. Check its spelling.")
        )

    @property
    def arguments(self) -> dict[str, Any]:
        """For `from_pretrained`, beside the name."""
        return {"subfolder": self.subfolder, **self.hub}

    def inside(self, folder: str) -> "Repository":
        return self._replace(subfolder=_joined(self.subfolder, folder))

    def json(self, file: str) -> dict[str, Any] | None:
        path = self._file(file)
        if path is None:
            return None
        content = parse_json(path.read_bytes(), repr(str(path)))
        if not isinstance(content, dict):
            raise Error(f"{str(path)!r} holds no JSON object. Download it again.")
        return content

    def has_weights(self, stem: str, variant: str | None) -> bool:
        if not self.is_remote:
            return self.weights(stem, variant) is not None
        import huggingface_hub

        asked = {key: self.hub[key] for key in ("revision", "token") if key in self.hub}
        files = [_joined(self.subfolder, file) for file in weight_files(stem, variant)]
        if huggingface_hub.is_offline_mode():
            cached = (
                huggingface_hub.try_to_load_from_cache(self.name, f, revision=asked.get("revision")) for f in files
            )
            return any(isinstance(path, str) for path in cached)
        return any(huggingface_hub.file_exists(self.name, file, **asked) for file in files)

    def weights(self, stem: str, variant: str | None) -> str | None:
        """A source for the weights named `stem`, downloaded if need be. None if there are none."""
        named = (self.json("config.json") or {}).get("transformers_weights") if stem == "model" else None
        if named is not None and (os.path.isabs(named) or ".." in pathlib.PurePath(named).parts):
            raise Error(f"the configuration of {self.name!r} has its weights outside its folder. Give them as source=.")
        if self.is_remote:
            return self._url(named or "")
        for file in (named,) if named else weight_files(stem, variant):
            if path := self._file(file):
                if file.endswith(".json") and not os.path.isdir(self.name):
                    self._download_shards(file)
                return str(path)
        return None

    def gguf(self, file: str) -> str:
        """A source for one of its GGUF files, downloaded with the other parts if need be."""
        if self.is_remote:
            return self._url(file)
        split = re.fullmatch(r"(.*-)\d{5}(-of-(\d{5})\.gguf)", file)
        parts = [f"{split[1]}{number + 1:05}{split[2]}" for number in range(int(split[3]))] if split else []
        if (path := self._file(file)) is None:
            raise FileNotFoundError(f"found no {file!r} in {self.name!r}. Check gguf_file=.")
        with ThreadPoolExecutor(_DOWNLOADS) as pool:
            list(pool.map(self._file, parts))
        return str(path)

    def _url(self, file: str) -> str:
        revision = urllib.parse.quote(self.hub.get("revision", "main"), safe="")
        return "hf://" + _joined(f"{self.name}@{revision}", self.subfolder, file)

    def _download_shards(self, index: str) -> None:
        shards = set((self.json(index) or {}).get("weight_map", {}).values())
        with ThreadPoolExecutor(_DOWNLOADS) as pool:
            list(pool.map(self.inside(posixpath.dirname(index))._file, shards))

    def _file(self, file: str) -> pathlib.Path | None:
        if os.path.isdir(self.name):
            path = pathlib.Path(self.name, self.subfolder, file)
            return path if path.is_file() else None
        import huggingface_hub.errors

        try:
            return pathlib.Path(huggingface_hub.hf_hub_download(self.name, _joined(self.subfolder, file), **self.hub))
        except huggingface_hub.errors.EntryNotFoundError:
            return None


class Options(NamedTuple):
    """`stream`'s arguments, for one model or pipeline."""

    source: Any
    strict: bool
    rename: Rename
    cache: Path | None
    variant: str | None
    model_class: Any
    """None for the class that the configuration names."""
    dtype: Any
    arguments: dict[str, Any]
    """The other arguments for `from_pretrained`."""

    @property
    def names(self) -> Strictness:
        """A model's own checkpoint may hold more than it needs, such as another head, as `from_pretrained` allows."""
        return Strictness(self.strict, self.strict and self.source is not None)


def _joined(*parts: str) -> str:
    return "/".join(part.strip("/") for part in parts if part)
