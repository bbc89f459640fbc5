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
    schedules_ahead: bool = False  # vLLM's async scheduling, or SGLang's overlap
    exact_lengths: bool = False  # `ignore_eos` with a limit; otherwise a reply ends with EOS
    max_context_tokens: int = 1 << 20
    splits_tail: bool = False  # vLLM: state layers cannot save a checkpoint inside a chunk
    attention_ranks: int = 1  # SGLang: above 1, the reservation is that of one such rank
    stages: int = 1  # vLLM: of a pipeline, each with an equal part of a step's time
    least_chunk_tokens: int = 4096  # vLLM: to which a pipeline cuts prefills


class Request(NamedTuple):
    arrival_ms: float
    input_tokens: int
    output_tokens: int
    # One for each full block of prompt + reply. An id stands for the whole prefix that its block
    # ends. Blocks past the end of the list are shared with no other request.
    ids: list[int]
    priority: int = 0  # the lowest goes first


class Result(NamedTuple):
    hit_tokens: int  # when it was first admitted
    ttft_ms: float
    e2e_ms: float
    preemptions: int
