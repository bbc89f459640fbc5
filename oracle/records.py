"""What goes into the driver and what comes out."""

from typing import NamedTuple


class Settings(NamedTuple):
    block_size: int
    pages: int  # not counting vLLM's null block
    max_batch_tokens: int
    max_seqs: int
    step_ms: float = 10
    token_ms: float = 0.02  # for each scheduled token, prefill or decode
    window: int = 0  # in tokens
    window_groups: int = 0
    state_groups: int = 0
    full_groups: int = 1


class Request(NamedTuple):
    arrival_ms: float
    input_tokens: int
    output_tokens: int
    # One for each full block of prompt + reply. An id stands for the whole prefix that its block
    # ends. Blocks past the end of the list are shared with no other request.
    ids: list[int]


class Result(NamedTuple):
    hit_tokens: int  # when it was first admitted
    ttft_ms: float
    e2e_ms: float


class Outcome(NamedTuple):
    preemptions: int
    results: list[Result]  # in the order of the requests
