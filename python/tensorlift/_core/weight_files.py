"""The names of a pretrained model's weights."""


def weight_files(stem: str, variant: str | None) -> tuple[str, ...]:
    """The names that `from_pretrained` tries, in its order, then .tlpack. Unlike Checkpoint, it needs no listing."""
    mark = f".{variant}" if variant else ""
    names: list[str] = []
    for start, ending in (stem, "safetensors"), ("pytorch_model" if stem == "model" else stem, "bin"), (stem, "tlpack"):
        single, index = f"{start}{mark}.{ending}", f"{start}.{ending}.index{mark}.json"
        names += (single, index) if stem == "model" else (index, f"{start}.{ending}{mark}.index.json", single)
    return tuple(dict.fromkeys(names))
