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
    """Uses only `Random.random`, the one stream that Python promises never to change."""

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
    turn: int  # in its conversation, as are the next two
    parent: int
    joins: tuple[int, ...]
    think_s: float
    calls_tool: bool
    input_tokens: int
    output_tokens: int
    id_runs: tuple[range, ...]


class _DrawnTurn(NamedTuple):
    arrival_s: float
    think_s: float  # before it
    own_tokens: int  # of its prompt, after the prefix
    reply_tokens: int

    @property
    def end_s(self) -> float:
        return self.arrival_s + FIRST_TOKEN_S + self.reply_tokens * SECONDS_PER_TOKEN


class _Prefix(NamedTuple):
    tokens: int
    id_runs: tuple[range, ...]  # of its full blocks


def synthesize(options: SynthOptions) -> Iterator[TraceRow]:
    """Bailian rows with a session_id, in order of arrival. Where agents branch, with the waits."""
    chats: dict[tuple[int, int], int] = {}
    requests = sorted(_Synthesizer(options).requests(), key=lambda request: request[:3])
    for chat, request in enumerate(requests):
        chats[request.session, request.turn] = chat
        row = TraceRow(
            chat_id=chat,
            parent_chat_id=chats.get((request.session, request.parent), -1),
            timestamp=request.arrival_ms / 1000,
            input_length=request.input_tokens,
            output_length=request.output_tokens,
            type=f"synthetic-{options.workload.lower()}",
            turn=request.turn,
            session_id=request.session,
            hash_ids=[block for run in request.id_runs for block in run],
        )
        if options.subagents or options.parallel_calls:
            row.wait_for = [chats[request.session, turn] for turn in request.joins]
            row.delay_ms = round(1000 * request.think_s)
            row.stop_reason = "tool_use" if request.calls_tool else "end_turn"
        yield row


def synthetic_lines(options: SynthOptions) -> Iterator[bytes]:
    return (msgspec.json.encode(row) + b"\n" for row in synthesize(options))


class _Synthesizer:
    def __init__(self, options: SynthOptions) -> None:
        self.options, self.dice = options, _Dice(options.seed)
        self.shape = shape = WORKLOADS[options.workload.lower()]
        self.prefixes = options.prefixes or shape.prefixes
        given = options.prefix_tokens
        self.prefix_tokens = shape.prefix_tokens if given is None else given
        self.next_id = self.prefixes * (self.prefix_tokens // options.block_size)
        self.session = 0
        self.made: list[_DrawnRequest] = []  # of that session

    def requests(self) -> Iterator[_DrawnRequest]:
        duration_s = parse_seconds(self.options.duration, "--duration", BARE_PERIOD)
        count = self.options.conversations
        for start_s in sorted(self.dice.uniform() * duration_s for _ in range(count)):
            self._agent(self._system_prompt(), self._turns(start_s), parent=0)
            yield from self.made
            self.session, self.made = self.session + 1, []

    def _system_prompt(self) -> _Prefix:
        blocks = self.prefix_tokens // self.options.block_size
        # Squaring makes the first prefixes the popular ones.
        first = int(self.dice.uniform() ** 2 * self.prefixes) * blocks
        return _Prefix(self.prefix_tokens, (range(first, first + blocks),))

    def _new_ids(self, count: int) -> range:
        self.next_id += count
        return range(self.next_id - count, self.next_id)

    def _agent(self, prefix: _Prefix, turns: list[_DrawnTurn], parent: int) -> tuple[int, float]:
        """Adds one agent's requests, and returns the last one's turn and end."""
        size, is_main, later_s = self.options.block_size, parent == 0, 0.0
        shared_blocks, joins = prefix.tokens // size, dict[int, float]()
        own_ids = self._new_ids((prefix.tokens + turns[-1].own_tokens) // size - shared_blocks)
        for number, turn in enumerate(turns, 1):
            turn = turn._replace(arrival_s=turn.arrival_s + later_s)
            tokens, calls_tool = prefix.tokens + turn.own_tokens, number < len(turns)
            full = (*prefix.id_runs, own_ids[: tokens // size - shared_blocks])
            # A partial block hashes differently from the full one that it grows into.
            ids = (*full, self._new_ids(int(tokens % size > 0)))
            request = _DrawnRequest(
                arrival_ms=int(turn.arrival_s * 1000),
                session=self.session,
                turn=len(self.made) + 1,
                parent=parent,
                joins=tuple(joins),
                think_s=turn.think_s,
                calls_tool=calls_tool,
                input_tokens=tokens,
                output_tokens=turn.reply_tokens,
                id_runs=ids,
            )
            self.made.append(request)
            parent, joins = len(self.made), {}
            if is_main and calls_tool:
                branches = self._branches(_Prefix(tokens, full), turn.end_s)
                joins = dict(self._agent(*branch, parent) for branch in branches)
                later_s += max(joins.values(), default=turn.end_s) - turn.end_s
        return parent, turn.end_s

    def _branches(self, prompt: _Prefix, start_s: float) -> list[tuple[_Prefix, list[_DrawnTurn]]]:
        """The sub-agents or the parallel calls that a tool call starts, if any."""
        subagents, calls, dice = self.options.subagents, self.options.parallel_calls, self.dice
        if not (subagents or calls) or (kind := dice.uniform()) >= subagents + calls:
            return []
        more = int(3 * dice.uniform())
        if kind < subagents:
            return [(self._system_prompt(), self._turns(start_s)) for _ in range(1 + more)]
        lengths = self.shape.usual.added_tokens, self.shape.usual.reply_tokens
        turns = (_DrawnTurn(start_s, 0.0, *map(dice.tokens, lengths)) for _ in range(2 + more))
        return [(prompt, [turn]) for turn in turns]

    def _turns(self, arrival_s: float) -> list[_DrawnTurn]:
        shape, dice, turns, think_s = self.shape, self.dice, [], 0.0
        own_tokens = dice.tokens(shape.opening_tokens)
        while own_tokens <= MAX_OWN_TOKENS:
            is_last = dice.uniform() < 1 / (self.options.turns or shape.turns)
            is_quick = not is_last and dice.uniform() < shape.quick_share
            kind = shape.quick if shape.quick and is_quick else shape.usual
            reply_tokens = dice.tokens(kind.reply_tokens)
            turns.append(_DrawnTurn(arrival_s, think_s, own_tokens, reply_tokens))
            if is_last:
                break
            think_s = dice.draw(kind.think_s)
            arrival_s += FIRST_TOKEN_S + reply_tokens * SECONDS_PER_TOKEN + think_s
            own_tokens += reply_tokens + dice.tokens(kind.added_tokens)
        return turns
