"""For KV cache connectors."""

from .._kv.connectors import LoadPolicy, caller_with, parse_settings
from .._kv.fingerprints import fingerprint_files, fingerprint_in_place, fingerprint_tensors
from .._kv.identity import as_text, changed_since, fingerprint_cache, fingerprint_once, hub_snapshot
from .._kv.keys import Media, chunk_keys, digest
from .._kv.pages import KVPages, as_block, at_addresses
from .._kv.store import KVJob, KVStore
