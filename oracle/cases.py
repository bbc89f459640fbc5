"""The seeded cases: small chat traces, and the pools that they are served from."""

import itertools
import random
from typing import NamedTuple

from oracle.records import Request, Settings

BLOCK_SIZE = 16
REQUESTS = 120
LONGEST_PROMPT = 400  # tokens; a conversation ends before it would pass this
RECENT = 14  # a request builds on one of so many before it
# A reply can be repeated only once it has ended, so such traces come in waves with pauses between.
WAVE = 12
PAUSE_MS = 60_000


class Case(NamedTuple):
    settings: Settings
    seed: int
    mean_gap_ms: float = 0  # between arrivals; 0 is one request at a time, with one output token
    repeats_replies: bool = False
    # No prompt ends on a block boundary, so full attention never computes a cached block again.
    ragged: bool = False
    shortest_reply: int = 1
    priorities: int = 1  # so many, drawn evenly


class Turn(NamedTuple):
    prompt: list[int]
    reply: list[int]


def conversations(case: Case, rng: random.Random) -> list[Turn]:
    """New chats, next turns, forks and exact repeats, as tokens."""
    unused_tokens = itertools.count()

    def text(shortest: int, longest: int) -> list[int]:
        return list(itertools.islice(unused_tokens, rng.randint(shortest, longest)))

    def extend(prefix: list[int]) -> list[int]:
        prompt = prefix + (text(130, 220) if rng.random() < 0.12 else text(1, 50))
        if rng.random() < 0.2:
            padding = -len(prompt) % BLOCK_SIZE
            prompt += text(padding, padding)
        if case.ragged and len(prompt) % BLOCK_SIZE == 0:
            prompt += text(1, BLOCK_SIZE - 1)
        return prompt

    system_prompts = [[], text(32, 32), text(53, 53), text(90, 90)]
    turns: list[Turn] = []
    open_turns: list[Turn] = []  # those that no request has continued yet
    while len(turns) < REQUESTS:
        kind = rng.choices(["new", "next", "fork", "repeat"], [20, 56, 12, 12])[0]
        this_wave = turns[len(turns) - len(turns) % WAVE :] if case.repeats_replies else []
        answered = [turn for turn in open_turns if turn not in this_wave]
        if kind == "new" or len(answered) < 4:
            prompt = extend(rng.choice(system_prompts))
        elif kind == "next":
            earlier = rng.choice(answered[-RECENT:-2])
            open_turns.remove(earlier)
            prompt = extend(earlier.prompt + (earlier.reply if case.repeats_replies else []))
        elif kind == "fork":
            earlier = rng.choice(turns[-RECENT:])
            prompt = extend(earlier.prompt[: rng.randint(1, len(earlier.prompt))])
        else:
            prompt = rng.choice(turns[-RECENT:]).prompt
        if len(prompt) <= LONGEST_PROMPT:
            longest_reply = rng.choice([3, 30, 80, 160]) if case.mean_gap_ms else 1
            turns.append(
                Turn(prompt, text(case.shortest_reply, case.shortest_reply - 1 + longest_reply))
            )
            open_turns.append(turns[-1])
    return turns


def arrivals_ms(case: Case, rng: random.Random) -> list[float]:
    """Poisson arrivals with some bursts, or one a second.

    Steps end a multiple of 0.02 ms after some arrival. Each arrival has its own remainder, so
    none falls on the end of a step, where rounding would decide which step it joins.
    """
    times, whole_ms = [], 0
    for index in range(REQUESTS):
        if not case.mean_gap_ms:
            whole_ms += 1000
        elif rng.random() > 0.15:
            whole_ms += round(rng.expovariate(1 / case.mean_gap_ms))
        if case.repeats_replies and index % WAVE == 0:
            whole_ms += PAUSE_MS
        times.append(round(whole_ms + index * 0.0001, 4))
    return times


def requests_of(case: Case) -> list[Request]:
    rng = random.Random(case.seed)
    names: dict[tuple[int, ...], int] = {}
    requests = []
    for turn, arrival_ms in zip(conversations(case, rng), arrivals_ms(case, rng), strict=True):
        tokens = turn.prompt + turn.reply
        ends = range(case.settings.block_size, len(tokens) + 1, case.settings.block_size)
        ids = [names.setdefault(tuple(tokens[:end]), len(names)) for end in ends]
        priority = rng.randrange(case.priorities)
        requests.append(Request(arrival_ms, len(turn.prompt), len(turn.reply), ids, priority))
    return requests


ROOMY = 10_000  # pages: nothing is evicted
FULL = Settings(BLOCK_SIZE, ROOMY, max_batch_tokens=120, max_seqs=8)
WINDOW = FULL._replace(window=2 * BLOCK_SIZE, window_groups=1)
WINDOW3 = FULL._replace(window=41, window_groups=3)
STATE = FULL._replace(state_groups=3)
SPLIT = STATE._replace(splits_tail=True)
BOTH = WINDOW._replace(state_groups=2)


def staged(settings: Settings, stages: int) -> Settings:
    return settings._replace(stages=stages, least_chunk_tokens=40)


def ahead(settings: Settings, pages: int, exact_lengths: bool = False) -> Settings:
    return settings._replace(pages=pages, schedules_ahead=True, exact_lengths=exact_lengths)


VLLM = {
    "full-roomy": Case(FULL, 1, 60),
    "full-tight": Case(FULL._replace(pages=100), 2, 160),
    "full-preempting": Case(FULL._replace(pages=48), 3, 120),
    "full-roomy-replies": Case(FULL, 4, 100, repeats_replies=True),
    "full-tight-ragged-replies": Case(FULL._replace(pages=160), 5, 100, True, ragged=True),
    "full-preempting-ragged-replies": Case(FULL._replace(pages=64), 6, 50, True, ragged=True),
    "full-tight-ragged": Case(FULL._replace(pages=100), 2, 160, ragged=True),
    "full-preempting-ragged": Case(FULL._replace(pages=48), 3, 120, ragged=True),
    "window-alone": Case(WINDOW._replace(pages=90), 7),
    "window-roomy": Case(WINDOW, 8, 60),
    "window-roomy-replies": Case(WINDOW, 19, 100, repeats_replies=True),
    "window-preempting": Case(WINDOW._replace(pages=80), 9, 90),
    "window-preempting-replies": Case(WINDOW._replace(pages=90), 10, 120, repeats_replies=True),
    "window3-alone": Case(WINDOW3._replace(pages=180), 11),
    "window3-roomy": Case(WINDOW3, 12, 60),
    "window3-preempting": Case(WINDOW3._replace(pages=110), 13, 120),
    "window3-preempting-replies": Case(WINDOW3._replace(pages=176), 14, 120, repeats_replies=True),
    "state-alone": Case(STATE._replace(pages=90), 15),
    "state-roomy": Case(STATE, 16, 60),
    "state-roomy-replies": Case(STATE, 20, 100, repeats_replies=True),
    "state-preempting": Case(STATE._replace(pages=104), 17, 170),
    "state-preempting-replies": Case(STATE._replace(pages=128), 18, 170, repeats_replies=True),
    "state-overloaded-replies": Case(STATE._replace(pages=200, max_seqs=16), 21, 15, True),
    "window-overloaded": Case(WINDOW._replace(pages=150, max_seqs=16), 22, 30),
    "both-preempting": Case(BOTH._replace(pages=140, max_seqs=16), 23, 60),
    "state-short-steps": Case(STATE._replace(pages=120, max_batch_tokens=12), 24, 250),
    "state-split-roomy": Case(SPLIT, 25, 60),
    "state-split-preempting": Case(SPLIT._replace(pages=104), 26, 120),
    "full-priorities": Case(FULL._replace(pages=48), 27, 100, priorities=3),
    "state-priorities": Case(STATE._replace(pages=104), 28, 120, priorities=3),
    "full-ahead-roomy": Case(ahead(FULL, ROOMY), 29, 60),
    "full-ahead-preempting": Case(ahead(FULL, 48), 30, 120),
    "full-ahead-exact-replies": Case(ahead(FULL, 64, True), 31, 50, repeats_replies=True),
    "full-ahead-priorities": Case(ahead(FULL, 48), 32, 100, priorities=3),
    "pp2-roomy": Case(staged(FULL, 2), 36, 60),
    "pp3-preempting": Case(staged(FULL._replace(pages=48), 3), 37, 100),
    "pp2-ahead-roomy": Case(staged(ahead(FULL, ROOMY), 2), 38, 60),
    "pp4-ahead-exact": Case(staged(ahead(FULL, ROOMY, True), 4), 39, 40),
    "pp2-ahead-preempting": Case(staged(ahead(FULL, 48), 2), 40, 100),
    "pp4-ahead-preempting-replies": Case(staged(ahead(FULL, 64), 4), 41, 50, repeats_replies=True),
    "pp2-ahead-priorities": Case(staged(ahead(FULL, 48), 2), 42, 100, priorities=3),
    "window3-ahead-preempting": Case(ahead(WINDOW3, 150), 33, 90),
    "state-ahead-preempting-replies": Case(ahead(STATE, 110), 34, 60, repeats_replies=True),
    "state-split-ahead-exact": Case(ahead(SPLIT, 110, True), 35, 120),
}

# A page is a token. A request reserves what its context leaves, so a short one reserves too little.
TOKENS = Settings(1, 40_000, max_batch_tokens=120, max_seqs=8, max_context_tokens=1024)
REFUSING = TOKENS._replace(pages=3000)
RETRACTING = TOKENS._replace(pages=4000, max_seqs=32, max_context_tokens=820, attention_ranks=2)
EXACT = TOKENS._replace(pages=900, max_seqs=16, exact_lengths=True)

SGLANG = {
    "roomy": Case(TOKENS, 1, 60),
    "roomy-replies": Case(TOKENS, 2, 100, repeats_replies=True),
    "refusing": Case(REFUSING, 3, 100),
    "refusing-replies": Case(REFUSING, 4, 60, repeats_replies=True),
    "ranks-refusing": Case(REFUSING._replace(attention_ranks=2, pages=2000), 5, 100),
    "ranks-retracting": Case(RETRACTING, 6, 100, shortest_reply=250),
    "retracting": Case(RETRACTING._replace(attention_ranks=1), 7, 100, shortest_reply=250),
    "retracting-priorities": Case(RETRACTING, 8, 100, shortest_reply=250, priorities=3),
    "exact": Case(EXACT, 9, 60),
    "ahead-roomy": Case(ahead(TOKENS, TOKENS.pages), 10, 60),
    "ahead-refusing-replies": Case(ahead(REFUSING, 3000), 11, 60, repeats_replies=True),
    # Here the KV of a reply's last token, which only the step too many computes, decides a hit.
    "ahead-evicting-replies": Case(ahead(REFUSING, 3000), 111, 60, repeats_replies=True),
    "ahead-retracting": Case(ahead(RETRACTING, 4000), 12, 100, shortest_reply=250),
    "ahead-exact": Case(ahead(EXACT, 900, True), 13, 60),
}

CASES = {"vllm": VLLM, "sglang": SGLANG}
