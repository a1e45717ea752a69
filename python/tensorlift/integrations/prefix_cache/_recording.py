"""Follows one call of `generate`: the tokens that it computes, and the recurrent state at some chunk boundaries.

Keys and values can be cut to any prefix afterwards. A recurrent state cannot, so it is copied as the model passes.
"""

import time
from typing import Any

import torch
import transformers

from ..._internal.kv import digest
from ._layout import Layout
from ._model import Request

# A state can outweigh thousands of tokens' keys and values, and each one cuts the prefill into one more pass.
_SPREAD_STATES = 8
# A single step costs at least as much as this many tokens of a prefill.
_STEP_COST = 8
# About a short question, in tokens.
_TAIL_STEPS = 32


def state_key(key: bytes) -> bytes:
    """For the recurrent state at the end of the chunk with this key."""
    return digest(key, "recurrent state")


def can_continue(layout: Layout, request: Request, tokens: int, chunk: int) -> bool:
    """Whether the state after `tokens` leaves a token to compute, and not so many single steps that a hit loses."""
    rest = len(request.tokens) - tokens
    return rest >= layout.min_pass and (not layout.stepwise or rest <= max(chunk, _TAIL_STEPS, tokens // _STEP_COST))


class Recorder(transformers.LogitsProcessor):
    """`generate` calls it after each pass, when the cache holds exactly the tokens that it is given."""

    def __init__(self, layout: Layout, cache: Any, chunk: int, request: Request) -> None:
        self.layout, self.cache, self.chunk, self._request = layout, cache, chunk, request
        self.states: dict[int, list[torch.Tensor]] = {}
        """By the number of chunks before each."""
        self.first_token_at = 0.0
        # Of several answers the next turn may continue any. It must also get the state that a prefill would give.
        self._keeps_answer = request.copies == 1 and layout.min_pass == 1
        self._answer: list[torch.Tensor] = []

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        length = input_ids.shape[1]
        if not self.first_token_at:
            scores[0, 0].item()  # waits for the device
            self.first_token_at = time.perf_counter()
        elif self._keeps_answer:
            self._answer.append(input_ids[0, -1:].clone())
        else:
            return scores
        if self.layout.state and not length % self.chunk:
            if length - 2 * self.chunk > len(self._request.tokens):  # a template may rewrite the answer's very end
                del self.states[length // self.chunk - 2]
            self.keep_state(length)
        return scores

    def keep_state(self, tokens: int) -> None:
        """In RAM, since the model may need all of the GPU's memory."""
        self.states[tokens // self.chunk] = [
            each.to("cpu", copy=True, memory_format=torch.contiguous_format)
            for each in self.layout.state_of(self.cache)
        ]

    def tokens(self) -> list[int]:
        """Those whose state the cache holds. `generate` may have undone a step that it took past the end."""
        tokens = self._request.tokens + (torch.cat(self._answer).tolist() if self._answer else [])
        return tokens[: min([len(tokens), *(keys.shape[2] for keys, _ in self.layout.pairs_of(self.cache))])]


def prefill(recorder: Recorder, prompt: torch.Tensor, restored: int, shared_chunks: int) -> int:
    """Computes the prompt in passes that end where a state is kept, and returns how many tokens the cache then holds.

    States are kept at even distances; at the last two boundaries, for another question on the same text; and where the
    prompt leaves what others have stored.
    """
    layout, chunk, length = recorder.layout, recorder.chunk, prompt.shape[1]
    first, last = restored // chunk + 1, (length - layout.min_pass) // chunk
    spacing = 1 << (max(last - first, 0) // _SPREAD_STATES).bit_length()
    kept = [
        count * chunk
        for count in range(first, last + 1)
        if count >= last - 1 or count == shared_chunks or not count % spacing
    ]
    stops = kept
    if layout.stepwise and (restored or kept):  # only the first pass may have several tokens
        start = restored + 1 if restored else next(each for each in kept if each >= min(kept[-1], length - _TAIL_STEPS))
        stops = list(range(start, length))
    held = restored
    for stop in stops:
        layout.advance(recorder.cache, prompt, held, stop)
        held = stop
        if stop in kept:
            recorder.keep_state(stop)
    return held
