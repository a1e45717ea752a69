"""The parts of the vLLM KV connector. Only `identity`, `layers`, `metrics` and `updates` import vLLM."""

import logging

log = logging.getLogger("vllm.tensorlift")  # under vLLM's logger, for its handler and level
