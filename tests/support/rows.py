"""Checks that a weight's first axis can be computed one index at a time."""

import torch

from tensorlift._io.transforms import load_all

from .tensors import assert_same


def assert_rows_are_independent(transform, checkpoint, expected):
    plans = transform.split()
    assert {each._replace(at=None) for sources, _ in plans for each in sources} == set(transform.sources)
    total = sum(each.size() for each in transform.sources)
    out = torch.zeros_like(expected)
    for place, (sources, compute) in zip(out, plans, strict=True):
        assert sum(each.size() for each in sources) < 1.1 * total / len(plans)
        data = load_all(checkpoint, [((source,), None) for source in sources])
        compute(*data, out=place) if compute else place.copy_(*data)
    made = {
        "in place": out,
        "parts": torch.stack(load_all(checkpoint, plans)),
        "whole": transform.load(checkpoint, "cpu"),
    }
    assert_same(made, dict.fromkeys(made, expected))
