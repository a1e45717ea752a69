"""Keys for a KV store, and its files."""


def keys_for(count, prefix=""):
    return [f"{prefix}/{number}".encode() for number in range(count)]


def entries(folder):
    """Oldest first."""
    return sorted(folder.rglob("*.kv"), key=lambda file: file.stat().st_ctime_ns)


def flip_last_byte(file):
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)
