"""A streamed mixture of experts fetches what its routers chose, and gives from_pretrained's results."""

import pytest
import safetensors.torch
import torch

import tensorlift
from tensorlift._stream import slots

transformers = pytest.importorskip("transformers")

LAYERS, EXPERTS, PICKS = 3, 32, 2
SIZES = {"vocab_size": 128, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": LAYERS, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": PICKS}
EXPERT = 3 * 128 * 64 * 2  # in bytes, as BF16
BUDGET = 2 * EXPERTS * EXPERT
CONFIGS = {
    "qwen3_moe": {"num_experts": EXPERTS, "moe_intermediate_size": 64},  # stored expert by expert
    "gpt_oss": {"num_local_experts": EXPERTS},  # stored merged, with biases
}
Auto = transformers.AutoModelForCausalLM


@pytest.fixture(scope="module", params=CONFIGS)
def folder(request, tmp_path_factory):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(request.param, **SIZES, **CONFIGS[request.param])
    Auto.from_config(config, dtype=torch.bfloat16).save_pretrained(path := tmp_path_factory.mktemp(request.param))
    return path


@pytest.fixture(autouse=True)
def poisoned_slots(monkeypatch):
    """Whatever was not fetched is NaN."""
    make = slots.SlotMemory.__init__

    def poisoned(self, *arguments):
        make(self, *arguments)
        self.bytes.data.fill_(0xFF)

    monkeypatch.setattr(slots.SlotMemory, "__init__", poisoned)


def both(folder, device, vram=BUDGET, **settings):
    streamed = tensorlift.stream(folder, device=device, vram=vram, dtype=torch.bfloat16, **settings)
    return streamed, Auto.from_pretrained(folder, dtype=torch.bfloat16, **settings).to(device)


def generated(model, batch=1, length=2, **settings):
    tokens = torch.arange(5, 5 + batch * length, device=model.device).view(batch, length) % 128
    settings |= {"max_new_tokens": 4, "min_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    return torch.stack(model.generate(tokens, **settings)["logits"])


def routed(model):
    return tensorlift.Streamer.of(model).stats()["routed"]


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
def test_every_implementation_is_exact_with_the_other_experts_poisoned(folder, device, implementation):
    streamed, resident = both(folder, device, experts_implementation=implementation)
    assert torch.equal(generated(streamed), generated(resident))
    with torch.no_grad():
        for token in (76, 77):  # the first may be probed: on a GPU, `generate` can decode with another implementation
            before = routed(streamed)
            streamed(torch.tensor([[token]], device=device))
    used = sum(routed(streamed)[tier] - before[tier] for tier in ("from_device", "from_ram", "from_storage"))
    assert used == LAYERS * PICKS
    for settings in ({"batch": 3}, {"num_beams": 3}, {"length": 100}):
        assert torch.equal(generated(streamed, **settings), generated(resident, **settings))


def moved_by(model, work):
    before = tensorlift.Streamer.of(model).stats()
    result, after = work(model), tensorlift.Streamer.of(model).stats()
    return result, sum(after[key] - before[key] for key in ("bytes_from_ram", "bytes_from_storage"))


def gradients(model, length=2):
    tokens = torch.arange(5, 5 + length, device=model.device)[None]
    loss = model(tokens, labels=tokens).loss
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, trained(model))])


def trained(model):
    return [each for each in model.parameters() if each.requires_grad]


@torch.no_grad()
def token(model):
    return model(torch.tensor([[77]], device=model.device)).logits


def test_a_lora_on_the_experts_runs_and_trains_with_only_the_chosen_ones(folder, device):
    peft, models = pytest.importorskip("peft"), []
    count = 1 if folder.name.startswith("gpt_oss") else 2  # backward fetches a weight without a LoRA again
    targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"][:count]
    for model in both(folder, device, experts_implementation="eager", attn_implementation="eager"):  # deterministic
        torch.manual_seed(1)
        config = peft.LoraConfig(r=2, target_modules=[], target_parameters=targets, init_lora_weights=False)
        models.append(peft.get_peft_model(model, config))
    streamed, resident = models
    for work, uses in ((gradients, 4), (token, 1)):
        expected = work(resident)
        assert expected.any()
        for _ in range(4):  # until no probe is due
            result, size = moved_by(streamed, work)
            assert torch.equal(result, expected)
        assert size <= uses * LAYERS * PICKS * EXPERT
    assert torch.equal(gradients(streamed, 100), gradients(resident, 100))
    assert torch.equal(generated(streamed), generated(resident))
    with streamed.disable_adapter(), resident.disable_adapter():
        assert torch.equal(token(streamed), token(resident))
    tensorlift.Streamer.of(streamed).resize(vram=12 * BUDGET)
    for model in models:
        model.merge_adapter()
    assert torch.equal(token(streamed), token(resident))
    with streamed.disable_adapter(), resident.disable_adapter():  # which edits the weights inside the wrapper's call
        assert torch.equal(token(streamed), token(resident))


def test_llama_4_moves_only_the_experts_that_have_tokens(tmp_path, device):
    settings = SIZES | {"num_local_experts": EXPERTS, "intermediate_size_mlp": 64}
    config = transformers.AutoConfig.for_model("llama4_text", **settings)
    Auto.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path)
    streamed, resident = both(tmp_path, device)
    for settings in ({}, {"batch": 3}, {"length": 200}):
        assert torch.equal(generated(streamed, **settings), generated(resident, **settings))
    result, size = moved_by(streamed, token)
    assert torch.equal(result, token(resident))
    assert size <= LAYERS * PICKS * EXPERT


@pytest.mark.parametrize("folder", ["qwen3_moe"], indirect=True)
@pytest.mark.parametrize("vram", [BUDGET, 10 * BUDGET])
def test_fp8_experts_are_cached_as_stored(folder, tmp_path, device, vram):
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    plain = dict(tensors)
    for name in [name for name in tensors if ".experts." in name]:
        tensors[name], scale = (tensors[name] * 100).to(torch.float8_e4m3fn), torch.rand(()) / 50
        tensors[f"{name}_scale"], plain[name] = scale, (tensors[name].float() * scale).bfloat16()
    safetensors.torch.save_file(tensors, tmp_path / "fp8.safetensors")
    transformers.AutoConfig.from_pretrained(folder).save_pretrained(tmp_path)
    safetensors.torch.save_file(plain, tmp_path / "model.safetensors")
    streamed = tensorlift.stream(folder, tmp_path / "fp8.safetensors", device=device, vram=vram, dtype=torch.bfloat16)
    resident = Auto.from_pretrained(tmp_path, dtype=torch.bfloat16).to(device)
    for length in (2, 100):
        assert torch.equal(generated(streamed, length=length), generated(resident, length=length))
    stats = routed(streamed)
    assert stats["bytes"] == (stats["from_ram"] + stats["from_storage"]) * (EXPERT // 2 + 3 * 4)
    assert bool(stats["passes"]) == (vram == BUDGET)
