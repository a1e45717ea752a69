"""frames-1/ holds lossless frames, and never changes. This reads them as docs/stored-formats.md says, with none of the
library's code; tests/c/codec/test_lossless.c has the library read them."""

import itertools
import struct
from pathlib import Path

import pytest

SEED = 0x0123456789ABCDEF
WORD = 2**64 - 1
MASKS = {"raw": 0xFFFFFFFF, "fp8": 0x81818181, "bf16": 0x83FF83FF, "f16": 0x01810181, "f32": 0x81000000}


def contents(size, masks):
    state = 1
    for at in range(size):
        state = (state * 1664525 + 1013904223) % 2**32
        mask = masks >> 8 * (at % 4) & 255
        yield state >> 24 if mask == 255 else state >> 24 & state >> 16 & mask


def checksum(frame):
    total = 0
    for i in range(1, len(frame) // 8):
        z = (struct.unpack_from("<Q", frame, 8 * i)[0] + SEED + i * 0x9E3779B97F4A7C15) & WORD
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & WORD
        z = (z ^ z >> 27) * 0x94D049BB133111EB & WORD
        total += z ^ z >> 31
    return total & WORD


def decode_stream(stream, frequencies, count):
    owners = [(symbol, rank) for symbol, frequency in enumerate(frequencies) for rank in range(frequency)]
    assert len(owners) == 4096
    states = list(struct.unpack_from("<32I", stream))
    words = (word for (word,) in struct.iter_unpack("<H", stream[128:]))
    symbols = bytearray(count + -count % 128)
    for row, step, lane in itertools.product(range(0, count, 128), range(4), range(32)):
        symbol, rank = owners[states[lane] % 4096]
        symbols[row + 4 * lane + step] = symbol
        state = frequencies[symbol] * (states[lane] >> 12) + rank
        states[lane] = (state << 16) + next(words) if state < 65536 else state
    assert (states, list(words)) == ([65536] * 32, [])
    return symbols[:count]


def decode(frame):
    stored_sum, size = struct.unpack_from("<QI", frame)
    assert stored_sum == checksum(frame)
    kinds = frame[12:16].rstrip(b"\0")
    count = -(-size // len(kinds))
    at, planes, tables = 16, [], {}
    for plane, kind in enumerate(kinds):
        planes.append(bytearray(frame[at : at + count] if kind == 1 else count))
        if kind == 3:
            tables[plane] = struct.unpack_from("<256H", frame, at)
        at += {1: count + -count % 16, 2: 0, 3: 512}[kind]
    streams = list(itertools.product(range(0, count, 8192), tables))
    start = at + 4 * len(streams)
    for (first, plane), end in zip(streams, struct.unpack_from(f"<{len(streams)}I", frame, at), strict=True):
        planes[plane][first : first + 8192] = decode_stream(frame[start:end], tables[plane], min(count - first, 8192))
        start = end
    assert frame[start:] == bytes(-start % 16)
    elements = bytearray()
    for element in zip(*planes, strict=True):
        elements += bytes(element)
        if len(element) > 1:
            top = element[-1] << 8 | element[-2]
            elements[-2:] = struct.pack("<H", top >> 1 | top % 2 << 15)
    return bytes(elements[:size])


@pytest.mark.parametrize(("name", "size"), [("raw", 21), ("fp8", 8400), ("bf16", 3001), ("f16", 16500), ("f32", 33002)])
def test_the_documented_format_decodes_the_samples(name, size):
    frame = (Path(__file__).with_name("frames-1") / f"{name}.frame").read_bytes()
    assert decode(frame) == bytes(contents(size, MASKS[name]))
