"""Running a streamed model under the least budget that works, beside the resident model."""

import torch
from support.tensors import assert_same

import tensorlift


def squeeze(model):
    """Gives the model's streamer its least budget, and returns the streamer."""
    streamer = tensorlift.Streamer.of(model)
    streamer.resize(vram=streamer.stats()["least_vram"])
    return streamer


def moved(streamer):
    report = streamer.stats()
    return report["bytes_from_ram"] + report["bytes_from_storage"]


def unmap(model):
    """from_pretrained leaves CPU weights in the mapped file, where MKL rounds otherwise if they are unaligned."""
    for part in getattr(model, "components", {"": model}).values():
        for parameter in part.parameters() if isinstance(part, torch.nn.Module) else ():
            if parameter.data_ptr() % 64:
                parameter.data = parameter.data.clone()
    return model


def assert_alike(run, streamed, resident):
    """`run` gives the same bits for both, twice, and the second time weights really were on the move."""
    streamer = squeeze(streamed)
    with torch.no_grad():
        expected = run(unmap(resident))
        for _ in range(2):
            before = moved(streamer)
            assert_same({"": run(streamed)}, {"": expected}, expected.device.type)
    assert expected.isfinite().all()
    assert moved(streamer) > before


def assert_same_layout(streamed, resident):
    def layout(model):
        tensors = dict((*model.named_parameters(), *model.named_buffers()))
        return {name: (each.dtype, each.shape, each.device) for name, each in tensors.items()}

    assert type(streamed) is type(resident)
    assert layout(streamed) == layout(resident)
    assert not any(module.training for module in streamed.modules())
