"""tensorlift.stream on a transformers model's name or folder: it must be what from_pretrained makes of it."""

import json
import shutil
import sys

import pytest
import safetensors.torch
import torch
from support.quantised import gguf_values, random_blocks, write_gguf
from support.streamed import assert_alike, assert_same_layout, squeeze, unmap
from support.tensors import assert_same

import tensorlift

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 6}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
Llama = transformers.LlamaForCausalLM


def saved(folder, model_class, config, **settings):
    torch.manual_seed(0)
    model_class(config).save_pretrained(folder, **settings)
    return folder


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = saved(tmp_path_factory.mktemp("llama"), Llama, transformers.LlamaConfig(**SIZES, **HEADS))
    transformers.GenerationConfig(max_new_tokens=3, repetition_penalty=1.5).save_pretrained(folder)
    return folder


def tokens(model):
    return torch.arange(5, 17, device=model.device)[None]


def logits(model):
    return model(tokens(model)).logits


def generated(model, inputs=None, **settings):
    inputs = tokens(model) if inputs is None else inputs
    result = model.generate(inputs, return_dict_in_generate=True, output_logits=True, **settings)
    return torch.stack(result["logits"])


def variation(folder, tmp_path, tensors, **settings):
    """A copy of a model's folder with other tensors and more settings."""
    config = json.loads((folder / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | settings))
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    return tmp_path


def tensors_of(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_a_folder_generates_as_from_pretrained_does(llama, dtype, device):
    streamed = tensorlift.stream(llama, device=device, dtype=dtype)
    resident = Llama.from_pretrained(llama, dtype=dtype).to(device)
    assert_same_layout(streamed, resident)
    assert streamed.generation_config.to_dict() == resident.generation_config.to_dict()
    assert streamed.name_or_path == str(llama)
    assert_alike(generated, streamed, resident)


@pytest.mark.parametrize("shards", [1, 2])
def test_a_folder_of_pytorch_files_computes_as_from_pretrained_does(tmp_path, shards):
    model = Llama(transformers.LlamaConfig(**SIZES, **HEADS, tie_word_embeddings=True, architectures=[Llama.__name__]))
    model.config.save_pretrained(tmp_path)
    state = model.state_dict()
    files = ["pytorch_model.bin"] if shards == 1 else [f"pytorch_model-0000{i}-of-00002.bin" for i in (1, 2)]
    owners = {name: files[i % shards] for i, name in enumerate(state)}
    for file in files:
        torch.save({name: state[name] for name in state if owners[name] == file}, tmp_path / file)
    if shards > 1:
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": owners}))
    torch.save({"state": torch.ones(2)}, tmp_path / "optimizer.pt")
    assert_same(tensorlift.load(tmp_path), state)
    streamed = tensorlift.stream(tmp_path, device="cpu")
    assert_alike(logits, streamed, Llama.from_pretrained(tmp_path))


def test_shards_variants_ties_subfolders_and_settings(tmp_path, device):
    config = transformers.LlamaConfig(**SIZES, **HEADS, tie_word_embeddings=True)
    saved(tmp_path / "part", Llama, config, max_shard_size="3MB", variant="mine")
    (tmp_path / "part/generation_config.json").unlink()
    settings = {"subfolder": "part", "variant": "mine", "attn_implementation": "eager", "rms_norm_eps": 0.1}
    streamed = tensorlift.stream(str(tmp_path), device=device, **settings)
    resident = Llama.from_pretrained(tmp_path, **settings).to(device)
    assert streamed.lm_head.weight is streamed.model.embed_tokens.weight
    assert streamed.config._attn_implementation == "eager"
    assert streamed.generation_config.to_dict() == resident.generation_config.to_dict()
    assert_alike(logits, streamed, resident)


@pytest.mark.parametrize("same", [True, False])
def test_embeddings_that_are_stored_twice_are_tied_only_if_equal(same, llama, tmp_path):
    tensors = tensors_of(llama)
    if same:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    folder = variation(llama, tmp_path, tensors, tie_word_embeddings=True)
    streamed = tensorlift.stream(folder, device="cpu")
    assert (streamed.lm_head.weight is streamed.model.embed_tokens.weight) == same
    assert_alike(logits, streamed, Llama.from_pretrained(folder))


def test_modules_that_transformers_keeps_in_float32_stay_so(tmp_path, device):
    config = transformers.T5Config(vocab_size=512, d_model=256, d_ff=512, num_layers=6)
    folder = saved(tmp_path, transformers.T5EncoderModel, config)
    streamed = tensorlift.stream(folder, device=device, dtype=torch.float16)
    resident = transformers.T5EncoderModel.from_pretrained(folder, dtype=torch.float16).to(device)
    assert {each.dtype for each in streamed.parameters()} == {torch.float16, torch.float32}
    assert_same_layout(streamed, resident)
    assert_alike(lambda model: model(tokens(model))[0], streamed, resident)


def test_experts_are_renamed_and_merged(tmp_path, device):
    config = transformers.MixtralConfig(**SIZES | {"intermediate_size": 128}, **HEADS, num_local_experts=12)
    folder = saved(tmp_path, transformers.MixtralForCausalLM, config)
    assert "model.layers.0.block_sparse_moe.experts.11.w1.weight" in tensors_of(folder)
    settings = {"dtype": torch.bfloat16, "experts_implementation": "eager"}
    resident = transformers.MixtralForCausalLM.from_pretrained(folder, **settings).to(device)
    assert_alike(logits, tensorlift.stream(folder, device=device, **settings), resident)


@pytest.mark.full
@pytest.mark.parametrize(
    "kind", ["bloom", "gemma3_text", "gpt_neox", "gpt_oss", "mamba", "opt", "qwen3_moe", "recurrent_gemma", "xglm"]
)
def test_architectures_of_every_kind_stream_and_load(kind, tmp_path):
    defaults = transformers.AutoConfig.for_model(kind)
    sizes = dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size", "moe_intermediate_size", "ffn_dim"), 64)
    sizes |= dict.fromkeys(("num_hidden_layers", "num_experts", "num_local_experts", "num_experts_per_tok"), 4)
    sizes |= HEADS | {"head_dim": 16, "lru_width": 64, "word_embed_proj_dim": 64}
    known = vars(defaults).keys() | defaults.attribute_map.keys()
    config = type(defaults)(**{name: size for name, size in sizes.items() if name in known})
    auto = transformers.AutoModelForCausalLM
    original = auto.from_config(config).eval()
    original.save_pretrained(tmp_path)
    streamed = tensorlift.stream(tmp_path, device="cpu", dtype=torch.bfloat16)
    assert_alike(logits, streamed, auto.from_pretrained(tmp_path, dtype=torch.bfloat16))

    original.save_pretrained(tmp_path / "plain", save_original_format=False)
    with torch.device("meta"):
        empty = auto.from_config(config).eval()
    tensorlift.load_into(empty, tmp_path / "plain", device="cpu")
    assert torch.equal(logits(empty), logits(original))


@pytest.mark.parametrize("model_class", [transformers.AutoModel, transformers.LlamaModel])
def test_another_class_leaves_the_head_unused(llama, model_class):
    streamed, resident = tensorlift.stream(llama, device="cpu", model_class=model_class), Llama.from_pretrained(llama)
    assert_alike(lambda model: model(tokens(model))[0], streamed, resident.model)


@pytest.mark.parametrize("side", [128, 200])
def test_an_fp8_model_is_dequantised_with_its_block_scales(side, llama, tmp_path, device):
    tensors, resident = tensors_of(llama), Llama.from_pretrained(llama, dtype=torch.bfloat16)
    for name in [name for name in tensors if "proj" in name]:
        weight = tensors[name] = (tensors[name] * 100).to(torch.float8_e4m3fn)
        scale = tensors[f"{name}_scale_inv"] = torch.rand([-(-size // side) for size in weight.shape]) / 50
        factors = torch.kron(scale, torch.ones(side, side))[: weight.shape[0], : weight.shape[1]]
        resident.get_parameter(name).data.copy_(weight.float() * factors)
    quantised = {"quant_method": "fp8", "weight_block_size": [side, side], "activation_scheme": "dynamic"}
    folder = variation(llama, tmp_path, tensors, quantization_config=quantised)
    assert_alike(logits, tensorlift.stream(folder, device=device, dtype=torch.bfloat16), resident.to(device))


def test_a_gguf_file_in_llama_cpps_layout(llama, tmp_path, device):
    gguf = pytest.importorskip("gguf")
    names, stored = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 6), {}
    resident = Llama.from_pretrained(llama, dtype=torch.bfloat16)
    for seed, (name, weight) in enumerate(tensors_of(llama).items()):
        theirs = names.get_name(name, try_suffixes=[".weight"])
        stored[theirs] = weight
        if weight.ndim == 2:
            blocks = random_blocks("Q4_0", weight.shape, largest=0.2, seed=seed)
            stored[theirs], values = (blocks, "Q4_0"), gguf_values(blocks, "Q4_0")
            if "q_proj" in name or "k_proj" in name:  # llama.cpp interleaves the halves of each head
                values = values.view(-1, 32, 2, 256).transpose(1, 2).reshape(weight.shape)
            resident.get_parameter(name).data.copy_(values)
    source = write_gguf(tmp_path / "a.gguf", stored | {"rope_freqs.weight": torch.ones(32)}, architecture="llama")
    assert_alike(logits, tensorlift.stream(llama, source, device=device, dtype=torch.bfloat16), resident.to(device))
    with pytest.raises(tensorlift.Error, match="head_count of 2, and the model's num_attention_heads is 4"):
        tensorlift.stream(
            llama,
            write_gguf(tmp_path / "c.gguf", stored, architecture="llama", metadata={"attention.head_count": 2}),
            device=device,
        )
    with pytest.raises(tensorlift.Error, match="architecture 'mamba'"):
        tensorlift.stream(llama, write_gguf(tmp_path / "b.gguf", stored, architecture="mamba"), device=device)


@pytest.mark.parametrize(
    ("architecture", "kind"),
    [(name, name) for name in ("qwen2", "qwen3", "phi3", "starcoder2", "gemma2", "t5")] + [("gemma3", "gemma3_text")],
)
def test_each_other_architecture_of_llama_cpp_gets_its_weights_back(architecture, kind, tmp_path):
    gguf = pytest.importorskip("gguf")
    sizes = {"vocab_size": 32, "hidden_size": 32, "num_hidden_layers": 1, "pad_token_id": 0, "eos_token_id": 1}
    sizes |= {"num_decoder_layers": 1, "d_ff": 32} if kind == "t5" else {"intermediate_size": 32}
    auto = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM
    resident = auto.from_config(transformers.AutoConfig.for_model(kind, **sizes, **HEADS))
    for parameter in resident.parameters():
        parameter.data = torch.randint(-64, 64, parameter.shape) / 64
    resident.save_pretrained(tmp_path)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], 1)
    stored = {  # llama.cpp folds the 1 that Gemma adds to a norm's weight into the file
        names.get_name(name, try_suffixes=[".weight", ".bias"]): each + ("gemma" in kind and "norm" in name)
        for name, each in tensors_of(tmp_path).items()
    }
    source = write_gguf(tmp_path / "a.gguf", stored, architecture=architecture)
    streamed = tensorlift.stream(tmp_path, source, device="cpu")
    assert_same({name: each.clone() for name, each in streamed.state_dict().items()}, resident.state_dict())


def test_a_text_encoder_in_llama_cpps_names(tmp_path):
    gguf = pytest.importorskip("gguf")
    config = transformers.UMT5Config(vocab_size=512, d_model=256, d_ff=512, num_layers=4)
    folder = saved(tmp_path, transformers.UMT5EncoderModel, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.T5ENCODER, 4)
    stored = {names.get_name(name, try_suffixes=[".weight"]): each for name, each in tensors_of(folder).items()}
    streamed = tensorlift.stream(
        folder, write_gguf(tmp_path / "a.gguf", stored, architecture="t5encoder"), device="cpu"
    )
    assert_alike(lambda model: model(tokens(model))[0], streamed, type(streamed).from_pretrained(folder))


def test_a_loader_that_writes_to_a_normalised_weight_changes_nothing(tmp_path, device):
    """transformers initialises the weight that weight_norm has computed, since no checkpoint holds that one."""
    sizes = {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 3, "conv_dim": [16] * 7}
    folder = saved(tmp_path, transformers.Wav2Vec2Model, transformers.Wav2Vec2Config(**sizes))
    sound = torch.randn(1, 2000, device=device)
    resident = transformers.Wav2Vec2Model.from_pretrained(folder).to(device)
    assert_alike(lambda model: model(sound)[0], tensorlift.stream(folder, device=device), resident)


def test_weights_that_transformers_would_take_from_other_files_are_not_overlooked(llama, tmp_path):
    folder = variation(llama, tmp_path, tensors_of(llama), transformers_weights="tuned.safetensors")
    (folder / "model.safetensors").rename(folder / "tuned.safetensors")
    (folder / "model.safetensors").write_bytes(b"")
    assert_alike(logits, tensorlift.stream(folder, device="cpu"), Llama.from_pretrained(llama))
    (folder / "adapter_config.json").write_text('{"base_model_name_or_path": "org/base"}')
    with pytest.raises(tensorlift.Error, match=r"holds a PEFT adapter.*source="):
        tensorlift.stream(folder, device="cpu")
    assert type(tensorlift.stream(folder, folder / "tuned.safetensors", device="cpu", config=llama)) is Llama
    (folder / "config.json").unlink()
    with pytest.raises(tensorlift.Error, match="Stream 'org/base', and then call load_adapter"):
        tensorlift.stream(folder, device="cpu")


def test_a_folders_own_code_runs_only_if_trusted(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("sys.path", list(sys.path))
    code = {"AutoModelForCausalLM": "own.Own"}
    folder = variation(llama, tmp_path, tensors_of(llama), architectures=["Own"], auto_map=code)
    (folder / "own.py").write_text("import transformers\nclass Own(transformers.LlamaForCausalLM): pass\n")
    assert type(tensorlift.stream(folder, device="cpu", trust_remote_code=False)) is Llama
    streamed = tensorlift.stream(folder, device="cpu", trust_remote_code=True)
    assert type(streamed).__name__ == "Own"
    assert_alike(logits, streamed, Llama.from_pretrained(llama))


def test_a_peft_lora(llama, tmp_path, device):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(Llama.from_pretrained(llama), config).save_pretrained(tmp_path)
    plain = logits(unmap(Llama.from_pretrained(llama).to(device)))
    resident = peft.PeftModel.from_pretrained(Llama.from_pretrained(llama).to(device), tmp_path)
    assert not torch.equal(logits(resident), plain)

    wrapped = peft.PeftModel.from_pretrained(tensorlift.stream(llama, device=device), tmp_path)
    assert_alike(logits, wrapped, resident)
    with wrapped.disable_adapter(), torch.no_grad():
        assert torch.equal(logits(wrapped), plain)

    adapted = tensorlift.stream(llama, device=device)
    adapted.load_adapter(str(tmp_path))
    assert_alike(logits, adapted, resident)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("reentrant", [True, False])
def test_a_lora_trains_under_gradient_checkpointing(llama, reentrant):
    peft = pytest.importorskip("peft")

    def gradients(model):
        torch.manual_seed(0)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.enable_input_require_grads()
        tuned = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False)).train()
        tuned(tokens(model), labels=tokens(model)).loss.backward()
        return {name: each.grad for name, each in tuned.named_parameters() if each.requires_grad}

    expected = gradients(unmap(Llama.from_pretrained(llama)))
    assert len(expected) == 24
    assert_same(gradients(tensorlift.stream(llama, device="cpu", vram="4MiB")), expected)


def test_wrong_weights_are_refused_before_transformers_makes_up_the_rest(llama, tmp_path, write, monkeypatch):
    monkeypatch.setattr(Llama, "_init_weights", None)
    tensors = tensors_of(llama)
    with pytest.raises(tensorlift.Error, match=r"lacks 'lm_head\.weight'.*no place for 'other'"):
        tensorlift.stream(llama, write({"other": torch.ones(1)}), device="cpu")
    with pytest.raises(tensorlift.Error, match="no place for 'other'"):
        tensorlift.stream(llama, write(tensors | {"other": torch.ones(1)}), device="cpu")
    with pytest.raises(tensorlift.Error, match=r"is \[512, 256\] in the checkpoint and \[9, 256\] in the model"):
        tensorlift.stream(llama, device="cpu", vocab_size=9)


def test_rename_and_strict_apply_to_a_source(llama, write):
    source = write({f"net.{name}": each for name, each in tensors_of(llama).items()} | {"other": torch.ones(1)})
    streamed = tensorlift.stream(llama, source, device="cpu", rename={"net": ""}, strict=False)
    assert_alike(logits, streamed, Llama.from_pretrained(llama))


def test_bad_names_and_arguments_say_what_to_do(llama, tmp_path):
    def refused(kind, message, name, **arguments):
        with pytest.raises(kind, match=message):
            tensorlift.stream(name, device="cpu", **arguments)

    refused(FileNotFoundError, "is no folder", tmp_path / "absent")
    refused(FileNotFoundError, r"no config\.json or model_index\.json", tmp_path)
    refused(tensorlift.Error, "as source=", llama / "model.safetensors")
    refused(TypeError, "'device_map' cannot be streamed", llama, device_map="auto")
    refused(TypeError, "'tp_plan' cannot be streamed", llama, tp_plan="auto")
    refused(TypeError, "not a pipeline", llama, source={"text_encoder": llama})
    shutil.copy(llama / "config.json", tmp_path)
    refused(FileNotFoundError, r"no model\.safetensors or model\.safetensors\.index\.json", tmp_path)
    variation(llama, tmp_path, {}, quantization_config={"quant_method": "hqq"})
    refused(tensorlift.Error, "quantised with 'hqq'", tmp_path)
    variation(llama, tmp_path, tensors_of(llama), architectures=["Unheard"])
    refused(tensorlift.Error, "no model named 'Unheard'", tmp_path)
    (tmp_path / "config.json").write_text("{")
    refused(tensorlift.Error, "is no JSON", tmp_path)


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "openai-community/gpt2",
        *(pytest.param(name, marks=pytest.mark.full) for name in ("google/flan-t5-small", "openai/whisper-tiny")),
    ],
)
def test_models_from_the_hub_generate_the_same_bits(name, device):
    streamed = tensorlift.stream(name, device=device)
    resident = type(streamed).from_pretrained(name).to(device)
    assert_same_layout(streamed, resident)
    assert streamed.generation_config.to_dict() == resident.generation_config.to_dict()
    size = sum(each.nbytes for each in resident.parameters())
    assert squeeze(streamed).stats()["budget"]["vram"] < 0.7 * size
    sound = torch.randn(1, 80, 3000, generator=torch.Generator().manual_seed(0)).to(device)
    settings = {"inputs": sound, "language": "en"} if "whisper" in name else {}  # or its encoder would run twice
    assert_alike(lambda model: generated(model, **settings, max_new_tokens=3), streamed, resident)


@pytest.mark.hub
def test_a_hub_url_is_read_without_a_download(tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    streamed = tensorlift.stream(f"hf://{name}@main", device="cpu", cache="", cache_dir=tmp_path)
    resident = unmap(transformers.AutoModel.from_pretrained(name))
    with torch.no_grad():
        assert torch.equal(streamed(tokens(streamed))[0], resident(tokens(resident))[0])
    assert not list(tmp_path.rglob("*.safetensors"))
