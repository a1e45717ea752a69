"""The soak's activities that need PyTorch, which an interpreter that only starts and exits need not wait for."""

import contextlib
import functools
import random

import safetensors.torch
import torch
from activities import Cancel, WithNumPy, assert_refused, assert_same, cancel

import tensorlift


class Layer(torch.nn.Module):
    """Its call checks its weight, unless it is the one that should fail."""

    def __init__(self, truth, weight):
        super().__init__()
        self.truth, self.weight = truth, torch.nn.Parameter(weight, requires_grad=False)

    def forward(self, failing):
        if failing is self:
            raise Cancel
        assert self.weight.cpu().numpy().tobytes() == self.truth.tobytes()
        return failing


class Experts(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = torch.nn.Parameter(weight, requires_grad=False)

    def forward(self, x, chosen, weights):
        return x + (self.weight[chosen][:, :, 0] * weights[..., None]).sum(1)


class Routed(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.experts = Experts(weight)

    def forward(self, x, chosen):
        return self.experts(x, chosen, torch.ones_like(chosen, dtype=x.dtype))


class WithTorch(WithNumPy):
    def __init__(self, folder, address, device):
        super().__init__(folder, address)
        self.device = device
        self.experts = safetensors.torch.load_file(self.folder / "mixture.safetensors", device=device)
        self.streamed = self.new_streamed(self.path, None)
        self.all += [self.load_into, self.stream, self.route, self.put_and_get_pages]

    def compute(self):
        matrix = torch.ones(4096, 4096, dtype=torch.bfloat16, device=self.device)
        for _ in range(100):
            product = matrix @ matrix
        assert product.eq(4096).all()

    def model(self, make):
        return torch.nn.Sequential(*(Layer(values, make(values.shape)) for values in self.truth.values()))

    def load_into(self):
        """A transposed weight is filled through Python's callback."""
        zeros = functools.partial(torch.zeros, device=self.device)
        model = self.model(random.choice([zeros, lambda shape: zeros(shape[::-1]).T]))
        source, cache = self.source()
        with contextlib.suppress(Cancel):
            tensorlift.load_into(model, source, cache=cache, progress=random.choice([False, False, cancel]))
            assert_same({name: weight.cpu() for name, weight in model.state_dict().items()}, self.truth)

    def new_streamed(self, source, cache):
        model = self.model(lambda shape: torch.empty(shape, device="meta"))
        return tensorlift.stream(model, source, device=self.device, vram="3MiB", cache=cache)

    def stream(self):
        """The model is dropped with blocks on their way."""
        model = self.new_streamed(*self.source())
        with contextlib.suppress(Cancel):
            model(random.choice([None, model[3]]))

    def stream_shared(self):
        tensorlift.Streamer.of(self.streamed).resize(vram=random.choice(["3MiB", "4MiB", "16MiB"]))
        with contextlib.suppress(Cancel):
            self.streamed(random.choice([None, self.streamed[5]]))

    def route(self):
        layers = [Routed(torch.empty_like(weight, device="meta")) for weight in self.experts.values()]
        source = self.folder / random.choice(["mixture.safetensors", "mixture.tlpack"])
        model = tensorlift.stream(torch.nn.ModuleList(layers), source, device=self.device, vram="1MiB")
        for _ in range(random.randrange(8)):
            for number, layer in enumerate(model):
                weight = self.experts[f"{number}.experts.weight"]
                chosen = torch.tensor([random.sample(range(len(weight)), 2)], device=self.device)
                x = torch.zeros(1, weight.shape[-1], device=self.device)
                assert torch.equal(layer(x, chosen), weight[chosen][:, :, 0].sum(1))

    def put_and_get_pages(self):
        """Floats are compressed, and come back into other pages."""
        number = random.randrange(8)
        layers = [weight.roll(number, 0) for weight in self.experts.values()]
        rooms = [torch.zeros_like(layer) for layer in layers]
        key, pages = b"pages %d" % number, random.sample(range(len(layers[0])), 3)
        self.store.put([key], [tensorlift.KVPages(layers, axis=0)[[5, 0, 9]]]).wait()
        job = self.store.get([key], [tensorlift.KVPages(rooms, axis=0)[pages]])
        if job.wait()[0]:
            assert all(torch.equal(room[pages], layer[[5, 0, 9]]) for room, layer in zip(rooms, layers, strict=True))
        assert job.results()[0] in {"ok", "absent", "vanished"}, job.results()

    def use_inherited(self):
        super().use_inherited()
        assert_refused(self.stream_shared)
