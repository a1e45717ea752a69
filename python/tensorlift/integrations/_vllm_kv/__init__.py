"""The parts of the vLLM KV connector. Only `model` and `metrics` import vLLM."""

import logging

log = logging.getLogger("vllm.tensorlift")  # under vLLM's logger, for its handler and level
