"""Every way in which the tests depart from what the pages say. Each key is a regular expression."""

# A block with one of these is skipped.
NOT_RUN = {
    r"\bmake\b|\bpytest\b|\bbench/|\bbuild/tests/": "it builds, tests or measures the checkout itself",
    r"\bpip\b|\bapt-get\b": "it installs packages; test_wheel.py installs a wheel and a git URL",
    r"sglang serve": "SGLang serves only on a GPU; tests/integrations/sglang runs its cache with these settings",
    r"\bsudo\b": "it changes the machine, as root",
}

# A block with one of these runs only with --full.
SLOW = (r"torchrun .* train\.py", r"vllm serve")

# The command needs no swap of devices, since it has the mock drivers.
ALWAYS = {
    r"(?<![\w/.])/(mnt|var)/": r"{root}/\1/",
    r"https://example\.org": "{server}",
    r"vllm serve MODEL": 'python -m contracts.docs.serve_once "$VLLM" serve models/llama',
    r"--tensor-parallel-size 8": "--tensor-parallel-size 2",
    r"-g 4000": "-g $(id -g)",
    r"height=480, width=832, num_frames=81": "height=16, width=16, num_frames=5, num_inference_steps=1",
}

# In Python, by the device that PyTorch has.
DEVICES = {
    "cpu": {r'"cuda(:\d)?"': '"cpu"', r'"nccl"': '"gloo"', r"torch\.cuda\.set_device.*": ""},
    "cuda": {r'"cuda:\d"': '"cuda:0"'},
}

# By the number of ranks. One needs no launcher, which takes seconds to start.
RANKS = {
    1: {
        r"torchrun --nproc-per-node 8": "RANK=0 LOCAL_RANK=0 WORLD_SIZE=1 MASTER_ADDR=127.0.0.1 MASTER_PORT=0 python",
        r"\(4, 2\)": "(1, 1)",
    },
    2: {r"--nproc-per-node 8": "--standalone --local-addr 127.0.0.1 --nproc-per-node 2", r"\(4, 2\)": "(1, 2)"},
}
