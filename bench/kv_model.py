"""The cases of kv.py that run a model: Llama 8B's architecture, with random weights that are made on the device."""

import collections
import shutil
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers

import harness
import kv_stores
from tensorlift.integrations.prefix_cache import PrefixCache
from tensorlift.integrations.prefix_cache._model import CACHE_ARGUMENT

_LLAMA_8B = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
_TOY = {"vocab_size": 1000, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 8}


def llama(layers: int, device: str) -> Any:
    """On the CPU only its attention state has the real size."""
    config = transformers.LlamaConfig(
        **(_TOY if device == "cpu" else _LLAMA_8B),
        num_hidden_layers=layers,
        num_key_value_heads=8,
        head_dim=128,
        max_position_embeddings=131072,
        rope_parameters={"rope_type": "default", "rope_theta": 500000.0},
        eos_token_id=None,
    )
    torch.manual_seed(0)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def first_token(model: Any, folder: Path, tokens: int, repeats: int) -> dict[str, Any]:
    """Milliseconds for `generate` to give one token, by recomputing and through the prefix cache."""
    prompt = torch.randint(model.config.vocab_size, (1, tokens), device=model.device)
    arguments = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": 1, "do_sample": False}

    def timed(generate: Callable[..., Any]) -> tuple[float, torch.Tensor]:
        began = time.perf_counter()
        logits = generate(prompt, **arguments, return_dict_in_generate=True, output_logits=True).logits[0].cpu()
        return 1e3 * (time.perf_counter() - began), logits

    began = time.perf_counter()
    with PrefixCache(model, folder, timeout=300) as cache:
        opening = 1e3 * (time.perf_counter() - began)
        timed(cache.generate)
        cache.flush()
        recomputed = [timed(model.generate) for _ in range(repeats)]
        harness.warm(folder)
        first, *cached = [timed(cache.generate) for _ in range(2 * repeats)]
        hashing = timeit.repeat(cache._identity.now, number=1, repeat=repeats)
    shutil.rmtree(folder)
    # The last token takes other kernels, so bfloat16 logits agree closely, not exactly.
    agreement = min(float(torch.cosine_similarity(logits, recomputed[0][1])) for _, logits in cached)
    if cache.restored_tokens != 2 * repeats * (tokens - 1) or not agreement > 0.9:
        raise AssertionError(f"{cache.restored_tokens} tokens were restored, and the logits agree to {agreement}")
    return {
        "opening": opening,
        "hashing": [1e3 * seconds for seconds in hashing],
        "recomputed": [ms for ms, _ in recomputed],
        "cached": [ms for ms, _ in cached],
        "note": f"the first hit took {first[0]:.0f} ms; the logits' cosine is {agreement:.4f}",
    }


@torch.inference_mode()
def decoding(
    model: Any, folder: Path, paged: kv_stores.Paged, batch: int, context: int, repeats: int
) -> dict[str, list[float]]:
    """Tokens/s alone and while a put runs, alternating. Raw writes of as many bytes make no call to the driver, so
    they show how much of the loss any use of the disk would cost."""
    cache, token = transformers.DynamicCache(), torch.ones((batch, 1), dtype=torch.long, device=model.device)
    for layer in range(model.config.num_hidden_layers):
        cache.update(*torch.randn((2, batch, 8, context, 128), dtype=model.dtype, device=model.device), layer)

    def speed(done: Callable[[], bool]) -> float:
        began, steps = time.perf_counter(), 0
        while not steps or not done():
            model(input_ids=token, **{CACHE_ARGUMENT: cache}).logits[:, -1].argmax(-1).cpu()
            cache.crop(-1)
            steps += 1
        return batch * steps / (time.perf_counter() - began)

    def for_seconds(seconds: float) -> Callable[[], bool]:
        end = time.perf_counter() + seconds
        return lambda: time.perf_counter() > end

    speed(for_seconds(0.3))
    found = collections.defaultdict(list)
    for _ in range(repeats):
        found["alone"].append(speed(for_seconds(0.7)))
        store, began = kv_stores.Tensorlift(folder, paged, "put"), time.perf_counter()
        job = store.start(store.store.put)
        found["beside puts"].append(speed(job.done))
        found["put rate"].append(paged.state.nbytes / (time.perf_counter() - began))
        store.finish(job)
        store.store.close()
        shutil.rmtree(folder)

        found["alone"].append(speed(for_seconds(0.7)))
        with ThreadPoolExecutor(1) as pool:
            writing = pool.submit(harness.write_rate, folder, paged.state.nbytes, 4, 16 << 20)
            found["beside bare writes"].append(speed(writing.done))
            writing.result()
    return found
