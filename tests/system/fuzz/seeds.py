"""usage: seeds.py FOLDER

Writes the fuzzers' first inputs to FOLDER/TARGET/. Each is the letter of a parser in fuzz_TARGET.c, then its words.
"""

import io
import json
import pickle
import struct
import sys
import zipfile
from pathlib import Path

COMMIT = "0123456789abcdef0123456789abcdef01234567"


def safetensors():
    table = {
        "__metadata__": {"format": "pt", "é\n": "\U0001f600\0", "list": [1.5e3, None, True, {"a": -1}]},
        "w": {"dtype": "F16", "shape": [1, 2], "data_offsets": [0, 4], "note": "x"},
        "empty": {"dtype": "I64", "shape": [0, 4294967296], "data_offsets": [4, 4]},
        "packed": {"data_offsets": [6, 9], "shape": [4], "dtype": "F6_E2M3"},
    }
    text = json.dumps(table).encode()
    yield "f", struct.pack("<Q", len(text)) + text + bytes(9)
    yield "j", text
    yield "j", '\ufeff{"__metadata__":{"a":NaN,"b":-Infinity},"é":{"dtype":"BOOL","shape":[],"data_offsets":[0,1]}}\x1a'
    yield "j", '{"__metadata__":null,"w":{"dtype":"U8","shape":[18446744073709551615],"data_offsets":[0,1]}}  '
    yield "w", "format", 'p"t\n', "a", "R23", "b\x01é", "B0Z", "c", "N"
    yield "w", "", "", "deep", "E" + "1" * 64, "wide", "E0~"


def gguf_file(version):
    count = "<I" if version == 1 else "<Q"

    def text(value):
        return struct.pack(count, len(value.encode())) + value.encode()

    def array(kind, *items):
        return struct.pack("<I", kind) + struct.pack(count, len(items)) + b"".join(items)

    def tensor(name, shape, kind, offset):
        sizes = b"".join(struct.pack(count, size) for size in shape)
        return text(name) + struct.pack("<I", len(shape)) + sizes + struct.pack("<IQ", kind, offset)

    entries = [
        ("general.alignment", 4, struct.pack("<I", 8)),
        ("split.count", 2, struct.pack("<H", 2)),
        ("split.no", 2, struct.pack("<H", 1)),
        ("split.tensors.count", 5, struct.pack("<i", 4)),
        ("tokens", 9, array(8, text("a"), text("é"))),
        ("nested", 9, array(9, array(6, struct.pack("<f", 0.5)), array(1, b"\xff"))),
    ]
    head = b"GGUF" + struct.pack("<I", version) + struct.pack(count, 2) + struct.pack(count, len(entries))
    head += b"".join(text(key) + struct.pack("<I", kind) + value for key, kind, value in entries)
    head += tensor("w", [2, 1], 0, 0) + tensor("q", [32], 2, 8)
    return head + bytes(-len(head) % 8 + 26)


def gguf():
    for version in (1, 3):
        yield "f", gguf_file(version)
        yield "s", gguf_file(version)
    for stranger in ("<!doctype html>", '{"error": "not found"}', "PK\3\4data.pkl", "ctorch\nT\np0\n", "oid sha256:"):
        yield "f", stranger
    yield "f", '// a comment\n{"weight_map": {}}'


def torch_pickle(legacy):
    """Written by hand, since torch is not needed to fuzz: one storage of 24 floats behind several kinds of tensor."""

    def value(plain, protocol=2):
        return pickle.dumps(plain, protocol)[2:-1]

    storage = b"(" + value("storage") + b"ctorch\nFloatStorage\n" + value("0") + value("cpu") + value(24)
    storage += value(("1", 2, 20)) + b"tQ" if legacy else b"tQ"
    hooks = b"\x89ccollections\nOrderedDict\n)R"
    view = b"(" + storage + value(1) + value((3, 2)) + value((1, 3)) + hooks
    plain = b"ctorch._utils\n_rebuild_tensor_v2\n" + view + b"tR"
    tensors = [
        b"ctorch._utils\n_rebuild_tensor_v3\n" + view + b"ctorch\nfloat8_e5m2\ntR",
        b"ctorch._utils\n_rebuild_parameter\n(" + plain + hooks + b"tR",
        b"ctorch._tensor\n_rebuild_from_type_v2\n(ctorch._utils\n_rebuild_tensor\ncm\nT\n" + view + b"t}tR",
    ]
    model = b"ccollections\nOrderedDict\n)R(" + value(7) + b"](" + b"".join(tensors) + b"q\x09h\x09eu}b"
    others = value("x") + value([{1}, b"b", 2**70, None, range(2)], 4) + value("loss") + value(0.5)
    return b"\x80\x02}(" + value("state_dict") + model + others + b"u."


def pytorch():
    yield "p", torch_pickle(False)
    start = b"".join(pickle.dumps(each, 2) for each in (0x1950A86A20F9469CFC6C, 1001, {}))
    yield "f", start + torch_pickle(True) + pickle.dumps(["0"], 2) + struct.pack("<Q", 24) + bytes(96)
    for zip64, file in ((False, io.BytesIO()), (True, io.BytesIO()), (False, Pipe()), (True, Pipe())):
        zipfile.ZIP64_LIMIT = 0 if zip64 else 1 << 30
        with zipfile.ZipFile(file, "w") as archive:
            for name, data in {"data.pkl": torch_pickle(False), "byteorder": b"little", "data/0": bytes(96)}.items():
                member = zipfile.ZipInfo(f"m/{name}")
                padding = -(file.tell() + 30 + len(member.filename) + 4 + 20 * zip64) % 64
                member.extra = b"FB" + struct.pack("<H", padding) + b"Z" * padding
                archive.writestr(member, data)
                member.CRC = 0
        yield "f", file.getvalue()


class Pipe(io.BytesIO):
    """On which zipfile ends each member with a descriptor, as PyTorch does."""

    def seek(self, *place):
        raise OSError


def stored_frames():
    return [path.read_bytes() for path in sorted((Path(__file__).parents[2] / "contracts/stored").glob("*/*.frame"))]


def tlpack():
    magic = b"\xffTLPACK\n"
    raw, zeros = struct.pack("<QII", 0, 20, 1) + bytes(range(32)), struct.pack("<QII", 0, 5000, 0x202)
    for frames in [(raw, zeros), *((zeros, each) for each in stored_frames())]:
        sizes = [struct.unpack_from("<I", frame, 8)[0] for frame in frames]
        table = b"".join(struct.pack("<II", size, len(frame)) for size, frame in zip(sizes, frames, strict=True))
        file = magic + struct.pack("<5Q", 1, sum(sizes), 2, 7, 0) + b"".join(frames) + table + bytes(8) + magic
        yield "f", file
    yield "g", file


def index():
    text = '{"metadata": {"total_size": 8}, "weight_map": {"v": "a\\\\b", "w": "./c", "\U0001f600": "m.safetensors"}}'
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be"):
        yield "i", text.encode(encoding)
    yield "i", '{"weight_map": {"w": "./c:x"}}'
    yield "p", '{"_class_name": "P", "vae": ["diffusers", "V"], "checker": [null, null], "scale": 1.5}'
    yield "f", "fp16", "model.safetensors.index.fp16.json", "m-01-of-02.gguf", "x.sft.part", "a.bin", "fp16/"
    yield "f", "", "model.safetensors", "model-00001-of-00002.safetensors", "model-1-of-3.safetensors", "mmproj.gguf"
    yield "f", "", "pytorch_model.bin", "weights", "config.json"
    yield "t", "layers.2.weight", "layers.2.weight.absmax", "layers.10.input_quantizer._amax", "k_scale", "logit_scale"


def stored():
    preamble = b"TLIFTKV\n" + struct.pack("<9Q", 1, 0, 112, 2, 5, 6, 7, 8, 9)
    yield "k", preamble + struct.pack("<4Q", 1, 0, 3, 0) + b"data"
    preamble = b"TLIFTKV\n" + struct.pack("<9Q", 2, 0, 144, 2, 5, 6, 7, 8, 9)
    yield "k", preamble + struct.pack("<8Q", 1, 0, (1 << 18) + 3, 0, 0, 32, 16, 16 << 32 | 32) + bytes(96)
    zeros = struct.pack("<QII", 0, 1 << 18, 0x202)
    for frame in stored_frames():
        table = struct.pack(
            "<8Q", 1 << 18, 0, struct.unpack_from("<I", frame, 8)[0], 0, 0, 16, 16 << 32 | len(frame), 0
        )
        yield "k", preamble + table + zeros + bytes(16) + frame
    yield "r", "tensorlift prefetch 1", "/models/a.gguf", "/é", ""
    yield "e", f"{COMMIT[:16]}-{COMMIT[:32]}.kv"
    yield "e", f"{COMMIT[:16]}-{COMMIT[:16]}.draft"
    yield "i", b"TLCACHE1" + struct.pack("<Q", 3 << 18) + b"s3://a/b" + bytes(7 * 8)
    yield "i", b"TLCACHE1" + struct.pack("<Q", 2**64 - 1) + bytes(8 * 8)
    yield "n", "model.safetensors", "vae/", ""
    yield "s", "hf://datasets/org/repo/vae", f"hf://datasets/org/repo@{COMMIT}/vae/model.safetensors"


def words():
    for size in ("4096", " 0.5T ", "8 GB", "12 bytes", "9007199254740993KiB"):
        yield "s", size
    yield "t", "bfloat16"
    yield "t", "q4_k"
    yield "e", "\x20a\x1b[2J\u202e\U0001f600\x85".encode() + b"\xed\xa0\x80\xff"
    yield "e", "é" + "\x07" * 510
    yield "p", "layers.[0-3]?.*[!a]", "layers.12.weight"
    yield "p", "vae", "vae.é"
    for name in ("auto", "CUDA", "vulkan:1", "GPU-abcd", "00000001:AF:00.0", "4090", "GPU-01ab", "nvidia", "1"):
        yield "d", name, "2, 0,1", "1"
    yield (
        "c",
        "--json",
        "--device=cpu",
        "--only=*",
        "--only",
        "a",
        "--timeout",
        "1.5s",
        "--chunk-size=2m",
        "--",
        "-model",
    )
    yield "c", "--io", "direct", "--gds=off", "--threads", "4", "--read-ahead", "0", "--devcie", "--help"
    yield "j", 'a "quoted" \\ é \u2028\n', "b"
    yield "j", struct.pack("<d", 0.1) + b"\xf0\x9f" * 130


def remote():
    yield "u", "https://me:p@ss@a.invalid:443/x y/z?X-Amz-Date=1&v=2#top", "../w?q"
    yield "u", "http://[::1]:8080?sv=1&sig=2", "//b.invalid/x"
    yield "u", "http://me:pass/word@a.invalid/", "https://a.invalid"
    for folder in ("models/a/", "s3://key:secret@bucket/a", "https://a.invalid/a%20b?token=1", "hf://org/repo@main"):
        yield "l", folder, "é %41.gguf"
    yield "a", "datasets/org/repo@refs/pr/1/vae/"
    yield "a", "models/org/repo@a%2Fb/model.gguf"
    facts = "Date: 9\r\nLast-Modified: 7\r\nContent-Length: 100\r\ncontent-range:bytes 0-99/1000 \r\n"
    yield "r", f'HTTP/1.1 100\r\n\r\nHTTP/1.1 206\r\n{facts}ETag: "e"\r\nRetry-After: 1.5\r\n\r\nTrailer: x\r\n'
    yield "r", f"HTTP/1.1 200\nContent-Encoding: aws-chunked\nContent-Range: bytes 5-5/*\nETag: W/{'e' * 250}\n\n"
    yield "r", 'HTTP/1.1 429\nRateLimit: "api";r=0;t=55, "pages";r=3;t=9\nRetry-After: 12 Nov\nDate: 3\n\n'
    yield "r", f"HTTP/1.1 503\nRetry-After: 1.{'0' * 320}\n\n"
    page = "<Key>p/a&amp;&#233;&#x1F600;</Key><Prefix>p/vae/</Prefix><IsTruncated>true</IsTruncated>"
    yield "x", page + "<NextContinuationToken>t</NextContinuationToken><Code>A.b</Code></ListBucketResult>", "p/"
    yield "b", page + "<NextContinuationToken>t+ &lt;</NextContinuationToken></ListBucketResult>", "my.bucket/p"
    yield "h", json.dumps({"sha": COMMIT})
    tree = json.dumps([{"path": "a/b", "type": "directory"}, {"path": "c", "type": "file"}])
    yield "h", tree, '<x>; rel=last, <?cursor=1>; title="a\\";b"; rel="first next"', tree


def settings():
    yield "v", "IO", "direct", "GDS", "off", "THREADS", "4", "CHUNK_SIZE", "2m", "STAGING", "1GB", "TIMEOUT", "1.5s"
    yield "v", "CACHE", "/cache", "READ_AHEAD", "0", "REQUESTS", "9", "TIMEOUT", "9" * 300
    config = '[profile "p"]\nregion = cn-north-1\nservices: s\ns3 =\n  addressing_style = virtual\n# role_arn = r\n'
    config += "[services s]\ns3 =\n endpoint_url = http://a.invalid:9000/\n[default]\ncredential_process = x"
    yield "a", config, "[p]\r\naws_access_key_id=id\r\naws_secret_access_key=secret\r\naws_session_token=t", "p"
    yield "a", "[DEFAULT]\nregion=a\n" + config, "", "", "~/$AWS_PROFILE/${HOME}/.aws/config"
    yield "y", "a: # b\r\n  base_path: 'c''d'\n  unet: |\n    e\n\n  clip: \"f\\\\g\" # h\ni:\n j: [k]\n"
    yield "s", f"# a\r\n{'ab' * 32} *./m.pt\nSHA256 (d/m.pt) = {'CD' * 32}\n{'ef ' * 32}", "m.pt"
    yield "n", "0-7,16-23,1023", "16", "32.0 GT/s PCIe"
    machine = "MemTotal: 1000 kB\nMemAvailable: 500 kB"
    yield "c", "0::/a/b", machine, "150000 100000", "9000", "8000", "7000", "active_file 10\ninactive_file 20"
    yield "c", "4:cpu,memory:/a", machine, "", "", "", "", "total_active_file 1", "9000", "70", "-1", "100000"
    for kind in ("ext4 /dev/a rw,data=ordered", "nfs4 h:/ proto=rdma", "fuse.rclone a\\040b rw", "fuseblk /dev/b rw"):
        yield "m", f"1 0 8:1 / / rw - xfs a rw\n2 1 0:0 / /a\\040b rw - {kind}\n", '// a\n/* b */{"key" : true}'
    yield "t", "backend : native, roundup_power2_divisions:[256:1,>:8],expandable_segments:True", "sh", "a;/b/vllm.py"


def frame():
    for sample in stored_frames():
        yield "d", struct.pack("<HH", 3, 60000) + sample[8:]
    for dtype in (8, 15, 18):
        yield "e", bytes([dtype, 40]) + b"\x01\x00\x80\x3f\x12\x00\x81\xbe\x07"


def quantized():
    u8, i8, e4m3, f16, i32, f32 = 5, 6, 8, 14, 16, 18
    parts = {
        (1, 2, 4): (e4m3, f32),
        (3,): (e4m3, u8),
        (4,): (i8, f16, i8, 0, i32),
        (5, 10, 11): (i32, f16, i32, 0, i32),
        (6,): (u8, u8),
        (7, 8, 9): (u8, e4m3, 0, f32),
        (12,): (i32, f16, i32),
        (13,): (u8, u8, 0, 0, 0, f32, f32, f32),
    }
    kinds = [(scheme, dtypes) for schemes, dtypes in parts.items() for scheme in schemes]
    for scheme, dtypes in kinds + [(0, (ggml,)) for ggml in range(258, 299)]:
        description = struct.pack("<6Q8H", 8, 32, 2, 4, 16, 2, *dtypes, *[0] * (8 - len(dtypes)))
        yield "w", description + bytes([scheme, 4, 0, f32, 0, 0, 0, 0]) + b"\1\0\0\0\x12\x34\x80\x3f"


def main(root):
    for target in (safetensors, gguf, pytorch, tlpack, index, stored, words, remote, settings, frame, quantized):
        folder = root / target.__name__
        folder.mkdir(parents=True, exist_ok=True)
        for number, (letter, *given) in enumerate(target()):
            parts = [word.encode() if isinstance(word, str) else word for word in given]
            (folder / str(number)).write_bytes(letter.encode() + b"\0".join(parts))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
