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
            turns.append(Turn(prompt, text(1, longest_reply)))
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
        ends = range(BLOCK_SIZE, len(tokens) + 1, BLOCK_SIZE)
        ids = [names.setdefault(tuple(tokens[:end]), len(names)) for end in ends]
        requests.append(Request(arrival_ms, len(turn.prompt), len(turn.reply), ids))
    return requests


ROOMY = 10_000  # pages: nothing is evicted
FULL = Settings(BLOCK_SIZE, ROOMY, max_batch_tokens=120, max_seqs=8)
WINDOW = FULL._replace(window=2 * BLOCK_SIZE, window_groups=1)
WINDOW3 = FULL._replace(window=41, window_groups=3)
STATE = FULL._replace(state_groups=3)

CASES = {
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
}
