"""Synthetic traces: conversations that each begin with one of a few shared prefixes."""

import math
import random
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from kvreplay.config.units import BARE_PERIOD, parse_seconds
from kvreplay.trace.tools.options import SynthOptions
from kvreplay.trace.tools.write import TraceRow

# How long a reply is taken to last, so that the next turn comes after it.
FIRST_TOKEN_S = 0.5
SECONDS_PER_TOKEN = 0.02
# A conversation ends rather than add more than this to its prefix.
MAX_OWN_TOKENS = 100_000


class LogNormal(NamedTuple):
    """A log-normal distribution with a cap."""

    median: float
    sigma: float
    most: float


class Turn(NamedTuple):
    """A reply, and what follows it if the conversation goes on."""

    reply_tokens: LogNormal
    think_s: LogNormal
    added_tokens: LogNormal


class TrafficShape(NamedTuple):
    turns: float
    prefixes: int
    prefix_tokens: int
    opening_tokens: LogNormal
    usual: Turn
    quick: Turn | None = None
    quick_share: float = 0.0


WORKLOADS = {
    # Coding agents: a system prompt with tools, a task with its files, then tool calls. A quick
    # call, such as a listing, adds a few tokens; reading a file adds thousands.
    "agentic": TrafficShape(
        turns=4.5,
        prefixes=3,
        prefix_tokens=2100,
        opening_tokens=LogNormal(5200, 0.5, 14_000),
        usual=Turn(LogNormal(240, 0.8, 2000), LogNormal(4, 1.0, 60), LogNormal(1300, 0.9, 9000)),
        quick=Turn(LogNormal(24, 0.5, 120), LogNormal(0.8, 0.8, 10), LogNormal(12, 0.8, 150)),
        quick_share=0.62,
    ),
    "chat": TrafficShape(
        turns=3,
        prefixes=8,
        prefix_tokens=600,
        opening_tokens=LogNormal(120, 1.2, 8000),
        usual=Turn(LogNormal(300, 0.7, 2000), LogNormal(25, 0.9, 600), LogNormal(50, 1.0, 4000)),
    ),
    # One question each about a few long documents.
    "shared-prefix": TrafficShape(
        turns=1,
        prefixes=16,
        prefix_tokens=8192,
        opening_tokens=LogNormal(200, 0.6, 2000),
        usual=Turn(LogNormal(150, 0.6, 1000), LogNormal(15, 0.8, 300), LogNormal(100, 0.6, 2000)),
    ),
}


class _Dice:
    """Draws only on `Random.random`, the one stream that Python promises never to change."""

    def __init__(self, seed: int) -> None:
        self.uniform = random.Random(seed).random

    def draw(self, spread: LogNormal) -> float:
        radius = math.sqrt(-2 * math.log(1 - self.uniform()))
        normal = radius * math.cos(2 * math.pi * self.uniform())
        return min(spread.median * math.exp(spread.sigma * normal), spread.most)

    def tokens(self, spread: LogNormal) -> int:
        return max(1, round(self.draw(spread)))


class _DrawnRequest(NamedTuple):
    arrival_ms: int
    session: int
    turn: int
    input_tokens: int
    output_tokens: int
    id_runs: tuple[range, ...]


def synthesize(options: SynthOptions) -> Iterator[TraceRow]:
    """Bailian rows with a session_id, in order of arrival."""
    last_chat: dict[int, int] = {}
    for chat, request in enumerate(sorted(_requests(options), key=lambda request: request[:3])):
        yield TraceRow(
            chat_id=chat,
            parent_chat_id=last_chat.get(request.session, -1),
            timestamp=request.arrival_ms / 1000,
            input_length=request.input_tokens,
            output_length=request.output_tokens,
            type=f"synthetic-{options.workload.lower()}",
            turn=request.turn,
            session_id=request.session,
            hash_ids=[block for run in request.id_runs for block in run],
        )
        last_chat[request.session] = chat


def synthetic_lines(options: SynthOptions) -> Iterator[bytes]:
    return (msgspec.json.encode(row) + b"\n" for row in synthesize(options))


def _requests(options: SynthOptions) -> Iterator[_DrawnRequest]:
    workload, dice = WORKLOADS[options.workload.lower()], _Dice(options.seed)
    size, prefixes = options.block_size, options.prefixes or workload.prefixes
    prefix_tokens = (
        workload.prefix_tokens if options.prefix_tokens is None else options.prefix_tokens
    )
    prefix_blocks = prefix_tokens // size
    duration_s = parse_seconds(options.duration, "--duration", BARE_PERIOD)
    starts_s = sorted(dice.uniform() * duration_s for _ in range(options.conversations))
    next_id = prefixes * prefix_blocks
    for session, start_s in enumerate(starts_s):
        # Squaring makes the first prefixes the popular ones.
        prefix_id = int(dice.uniform() ** 2 * prefixes) * prefix_blocks
        turns = list(_turns(workload, options.turns or workload.turns, start_s, dice))
        own_id = next_id
        next_id += (prefix_tokens + turns[-1][1]) // size - prefix_blocks
        for turn, (arrival_s, own_tokens, output_tokens) in enumerate(turns, 1):
            full_blocks, tail = divmod(prefix_tokens + own_tokens, size)
            # A partial block hashes differently from the full one that it grows into.
            tail_ids = range(next_id, next_id + (tail > 0))
            next_id += len(tail_ids)
            runs = (
                range(prefix_id, prefix_id + prefix_blocks),
                range(own_id, own_id + full_blocks - prefix_blocks),
                tail_ids,
            )
            tokens = prefix_tokens + own_tokens
            yield _DrawnRequest(int(arrival_s * 1000), session, turn, tokens, output_tokens, runs)


def _turns(
    workload: TrafficShape, mean_turns: float, arrival_s: float, dice: _Dice
) -> Iterator[tuple[float, int, int]]:
    """Each turn's arrival, its prompt's tokens after the prefix, and its reply's tokens."""
    own_tokens = dice.tokens(workload.opening_tokens)
    while own_tokens <= MAX_OWN_TOKENS:
        is_last = dice.uniform() < 1 / mean_turns
        is_quick = not is_last and dice.uniform() < workload.quick_share
        turn = workload.quick if workload.quick and is_quick else workload.usual
        reply_tokens = dice.tokens(turn.reply_tokens)
        yield arrival_s, own_tokens, reply_tokens
        if is_last:
            return
        arrival_s += FIRST_TOKEN_S + reply_tokens * SECONDS_PER_TOKEN + dice.draw(turn.think_s)
        own_tokens += reply_tokens + dice.tokens(turn.added_tokens)
