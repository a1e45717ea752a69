"""The parts of the vLLM connector that need no vLLM, and the layouts that vLLM gives its caches on a GPU."""

import itertools
import threading
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.command import wait_for
from support.kv import entries, flip_last_byte

import tensorlift
from tensorlift.integrations.vllm_kv._keys import Group, KeyFactory, choose_chunk_tokens, longest_hit
from tensorlift.integrations.vllm_kv._types import Entry, Load, Save, SchedulerMetadata, Settings
from tensorlift.integrations.vllm_kv._worker import GroupPages, Worker

PAGES = 6
# The order in memory of layers, blocks, heads, tokens and content.
ORDERS = ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"]
# Heads, tokens, content and dtype; and how many of a kernel's blocks make a page.
CACHES = {
    "FlashAttention": (8, 16, 256, torch.bfloat16, 1),
    "FlashInfer, FP8, in cut pages": (2, 16, 128, torch.float8_e4m3fn, 4),
    "MLA": (1, 16, 576, torch.bfloat16, 1),
    "MLA, packed": (1, 64, 656, torch.uint8, 1),
}


def noise(count, device):
    return torch.randint(1, 256, (count,), dtype=torch.uint8).to(device)


def make_layers(order, cache, device="cpu", pages=PAGES):
    heads, tokens, content, dtype, cuts = CACHES[cache]
    sizes = dict(zip("LBHNC", (3, pages * cuts, heads, tokens, content), strict=True))
    raw = noise(torch.Size(sizes.values()).numel() * dtype.itemsize, device)
    whole = raw.view(dtype).view([sizes[axis] for axis in order]).permute([order.index(axis) for axis in "LBHNC"])
    return list(whole), cuts * heads * tokens * content * dtype.itemsize


def group_of(layers, page_bytes, pages=PAGES):
    return GroupPages({f"layer {number}": (layer, page_bytes) for number, layer in enumerate(layers)}, pages)


def by_page(layers):
    return torch.stack([layer.view(torch.uint8).cpu().reshape(PAGES, -1) for layer in layers], 1)


def run_step(worker, **operations):
    worker.start_loads(SchedulerMetadata(**operations))
    worker.start_saves(SchedulerMetadata(**operations))
    polls = []
    wait_for(lambda: polls.append(worker.poll()) or polls[-1].metadata)
    return polls[-1]


def copy_through_store(folder, layers, page_bytes):
    expected = by_page(layers)
    expected[[0, 5]] = expected[[4, 1]]
    with tensorlift.KVStore(folder, namespace="test") as store:
        worker = Worker(store, {0: group_of(layers, page_bytes)}, 0, writes=True)
        run_step(worker, saves=[Save(0, Entry(0, 0, b"key", [4, 1]), None)])
        finished = run_step(worker, loads=[Load(1, "request", [Entry(0, 0, b"key", [0, 5])], True, True)])
    assert (finished.loaded_requests, finished.failed_pages) == ({"request"}, set())
    assert torch.equal(by_page(layers), expected)


@pytest.mark.parametrize(
    ("order", "cache"), [pair for pair in itertools.product(ORDERS, CACHES) if "cut" not in pair[1] or "LB" in pair[0]]
)
def test_pages_are_copied_and_no_other_byte_changes(tmp_path, device, order, cache):
    copy_through_store(tmp_path, *make_layers(order, cache, device))


@pytest.mark.full
@pytest.mark.parametrize("newest", [False, True])
def test_every_layout_that_vllm_itself_makes(tmp_path, unstarted, newest):
    with unstarted(newest=newest) as engine:
        layouts = engine.gpu_layouts()
    assert {order for _, order, _ in layouts} == set(ORDERS)
    for number, (layers, page_bytes) in enumerate(layouts.values()):
        raw = noise(1 << 18, "cpu").view(torch.bfloat16)
        copy_through_store(tmp_path / str(number), [raw.as_strided(*layer) for layer in layers], page_bytes)


def test_the_layouts_name_follows_the_order_within_a_page_and_not_the_number_of_pages():
    def name(order, pages):
        return group_of(*make_layers(order, "FlashAttention", pages=pages), pages).layout

    assert name("LBHNC", 6) != name("LBNHC", 6)
    for order in ORDERS:
        assert name(order, 6) == name(order, 9)


def test_the_pages_that_an_extensible_cache_only_reserved_are_left_out():
    layers, page_bytes = make_layers("LHBNC", "FlashAttention", pages=2 * PAGES)
    group = group_of(layers, page_bytes)
    assert (len(group.blocks), group.page_bytes) == (PAGES, 3 * page_bytes)


def test_an_entry_of_plain_bytes_as_the_first_release_stored_them_is_a_hit(tmp_path):
    layers, page_bytes = make_layers("LBHNC", "FlashAttention")
    with tensorlift.KVStore(tmp_path, namespace="test") as store:
        store.put([b"key/0/0"], [[layer[1].view(torch.uint8) for layer in layers]]).wait()
        worker = Worker(store, {0: group_of(layers, page_bytes)}, 0, writes=True)
        finished = run_step(worker, loads=[Load(0, "request", [Entry(0, 0, b"key", [2])], True, True)])
    assert not finished.failed_pages
    assert torch.equal(by_page(layers)[2], by_page(layers)[1])


def test_once_the_cache_is_unmapped_no_job_runs_and_none_starts(tmp_path, device):
    layers, page_bytes = make_layers("LBHNC", "FlashAttention", device)
    with tensorlift.KVStore(tmp_path, namespace="test") as store:
        worker = Worker(store, {0: group_of(layers, page_bytes)}, 0, writes=True)
        worker.start_saves(SchedulerMetadata(saves=[Save(n, Entry(0, n, b"%d" % n, [n]), None) for n in range(PAGES)]))
        worker.stop()
        assert len(worker.poll().metadata.results) == PAGES
        assert run_step(worker, saves=[Save(9, Entry(0, 0, b"late", [0]), None)]).metadata.stale_epoch == 0
        assert store.lookup([b"late/0/0"]) == [False]


def test_a_layer_that_reads_anothers_cache_is_stored_once():
    layers, page_bytes = make_layers("LBHNC", "MLA")
    assert group_of([*layers, layers[0]], page_bytes).page_bytes == 3 * page_bytes


@pytest.mark.parametrize(
    "layer",
    [
        torch.zeros(2, PAGES, 16, 4, 8),  # keys, then values
        torch.zeros(PAGES - 1, 4, 16, 16),
        torch.zeros(PAGES, 4, 16, 8),
        torch.zeros(PAGES, 4, 16, 16).transpose(2, 3),
        [torch.zeros(PAGES, 4, 16, 16)],
    ],
)
def test_an_unknown_layout_is_refused(layer):
    with pytest.raises(ValueError, match=r"layer 0 .* cannot store it"):
        group_of([layer], 4 * 16 * 16 * 4)


@pytest.mark.parametrize("keeps_prefix", [True, False])
def test_a_damaged_entrys_pages_are_cleared_and_reported(tmp_path, device, keeps_prefix):
    layers, page_bytes = make_layers("LBNHC", "FlashAttention", device)
    with tensorlift.KVStore(tmp_path, namespace="test") as store:
        worker = Worker(store, {0: group_of(layers, page_bytes)}, 0, writes=True)
        run_step(worker, saves=[Save(0, Entry(0, 1, b"second", [1]), b"first")])
        flip_last_byte(*entries(tmp_path))
        run_step(worker, saves=[Save(1, Entry(0, 0, b"first", [0]), None)])
        expected = by_page(layers)
        expected[2], expected[3] = expected[0], 0
        wanted = [Entry(0, 0, b"first", [2]), Entry(0, 1, b"second", [3])]
        finished = run_step(worker, loads=[Load(2, "request", wanted, keeps_prefix, True)])
    assert torch.equal(by_page(layers), expected)
    assert (finished.failed_pages, finished.failed_requests) == (({3}, set()) if keeps_prefix else (set(), {"request"}))
    assert finished.metadata.results[0].first_miss == 1


def test_ranks_with_the_same_bytes_store_them_once(tmp_path):
    first, second = (make_layers("LBHNC", "MLA") for _ in range(2))
    with tensorlift.KVStore(tmp_path, namespace="test") as store:
        writer, reader = (Worker(store, {0: group_of(*each)}, 0, writes=each is first) for each in (first, second))
        for worker in (reader, writer):
            run_step(worker, saves=[Save(0, Entry(0, 0, b"key", [1]), None)])
        run_step(reader, loads=[Load(1, "request", [Entry(0, 0, b"key", [2])], True, True)])
    assert torch.equal(by_page(second[0])[2], by_page(first[0])[1])


@pytest.mark.parametrize(
    ("token_bytes", "page_tokens", "tokens"),
    [
        (128 << 10, 16, 256),  # Llama 3 8B
        (320 << 10, 16, 96),  # Llama 3 70B on one GPU
        (61 * 1152, 64, 256),  # DeepSeek V3
        (4 << 10, 16, 512),
        (512 << 10, 128, 128),
    ],
)
def test_chunks_come_to_between_2_and_32_mib_or_one_page(token_bytes, page_tokens, tokens):
    assert choose_chunk_tokens([Group(page_tokens)], [token_bytes * page_tokens], None) == tokens


def test_a_recurrent_states_size_does_not_shorten_the_chunks():
    state = Group(16, 1, recurrent=True)
    assert choose_chunk_tokens([state], [80 << 20], None) == 256
    assert choose_chunk_tokens([Group(16), state], [2 << 20, 80 << 20], None) == 256
    assert choose_chunk_tokens([Group(528), state._replace(page_tokens=528)], [16 << 20] * 2, None) == 528


def test_a_chunk_is_whole_pages_of_every_group():
    with pytest.raises(ValueError, match="chunk_tokens is 48, and vLLM's blocks have 32"):
        choose_chunk_tokens([Group(16), Group(32, 127)], [1, 1], 48)


@given(st.data(), st.lists(st.none() | st.integers(1, 30), min_size=1, max_size=3), st.integers(0, 24))
def test_the_hit_is_the_longest_for_which_every_token_that_is_read_is_held(data, windows, computed_pages):
    groups, computed = [Group(2, window) for window in windows], 2 * computed_pages
    stored = [set(range(8)) - data.draw(st.sets(st.integers(0, 7), max_size=3)) for _ in groups]

    def holds(group, present, end):
        held = {page for chunk in present for page in group.pages(chunk, 8)}
        return all(token // 2 in held for token in range(max(computed, end - (group.window or end)), end))

    hits = [n for n in range(9) if 8 * n > computed and all(map(holds, groups, stored, itertools.repeat(8 * n)))]
    assert longest_hit(groups, stored, computed, 8, 8) == max(hits, default=0)


def test_a_hit_stops_before_ranges_of_tokens_that_it_would_cut():
    def hit(*unsplittable):
        return longest_hit([Group(2)], [range(8)], 0, 4, 8, unsplittable)

    assert [hit(range(24, 32)), hit(range(32, 40)), hit(range(30, 33)), hit(range(9, 26), range(26, 40))] == [
        4,
        4,
        3,
        1,
    ]


def request(lora=None, **fields):
    lora = lora and SimpleNamespace(lora_int_id=lora[0], lora_path=lora[1], is_3d_lora_weight=False, load_inplace=False)
    usual = {"all_token_ids": [1, 2], "prompt_embeds": None, "resumable": False, "mm_features": [], "cache_salt": None}
    usual["sampling_params"] = SimpleNamespace(extra_args=None)
    return SimpleNamespace(lora_request=lora, **usual | fields)


@pytest.mark.parametrize(
    "field",
    [
        {"prompt_embeds": object()},
        {"resumable": True},
        {"mm_features": [object()]},
        {"sampling_params": SimpleNamespace(extra_args={"prefix_lm_len": 2})},
    ],
)
def test_a_request_that_its_key_would_not_cover_has_none(field):
    assert KeyFactory(2, str.encode, media_hashed=False).keys(request(**field)) is None


def test_media_are_known_by_their_content_whatever_a_client_calls_them():
    def keys(**fields):
        data = {name: SimpleNamespace(data=value) for name, value in fields.items()} or None
        image = SimpleNamespace(identifier="uuid", mm_position=SimpleNamespace(offset=0, length=1), data=data)
        found = KeyFactory(2, str.encode, media_hashed=True).keys(request(mm_features=[image]))
        return found and found.first(1)

    assert keys(pixels=[torch.ones(3)]) == keys(pixels=[torch.ones(3)]) != keys(pixels=[torch.zeros(3)])
    assert keys() is keys(address=64, monotonic_id=1) is None


def test_an_adapter_is_hashed_in_the_background_and_an_id_that_two_have_shared_has_no_keys():
    readable = threading.Event()
    factory = KeyFactory(2, lambda path: readable.wait() and path.encode(), media_hashed=True)
    early = factory.keys(request((1, "a")))
    assert (early.ready, early.first(1)) == (False, [])
    readable.set()

    def count(*lora):
        keys = factory.keys(request(lora))
        wait_for(lambda: keys.ready)
        return len(keys.first(1))

    assert [count(1, "a"), count(1, "b"), count(1, "a"), count(2, "b")] == [1, 0, 0, 1]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, 'Add "folders"'),
        ({"folder": "/kv"}, "no setting 'folder'. It takes folders, "),
        ({"folders": "/kv", "share": "false"}, "share .* is 'false'. Give true or false"),
        ({"folders": "/kv", "chunk_tokens": True}, "Give a whole number"),
        ({"folders": "/kv", "timeout": 0}, "timeout .* is 0. Give a number above 0"),
    ],
)
def test_a_wrong_setting_is_named(given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Settings.parse(given)
