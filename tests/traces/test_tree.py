import pickle
import random

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings, strategies as st

from kvreplay.cache.replay import ceiling_blocks
from kvreplay.library.reading import read_trace
from kvreplay.trace.tree.blocks import block_numbers, recut
from kvreplay.trace.tree.walks import crossings, last_uses
from traces.helpers import blocks_of, check_invariants, contents, hit_blocks, naive_ceiling, row

SIZE = 4
IDS = st.sampled_from([0, 1, 2, 3, 4, -1, 2**32, 2**63 - 1, -(2**63)])


@st.composite
def prompts(draw):
    """(tokens, ids), most of which extend or cut an earlier one."""
    made = [(5, [0])]
    for _ in range(draw(st.integers(1, 14))):
        ids = draw(st.sampled_from(made))[1][: draw(st.integers(0, 8))]
        ids += draw(
            st.lists(IDS, max_size=4) | st.builds(list, st.builds(range, st.integers(0, 5)))
        )
        made.append((max(1, len(ids) * SIZE + draw(st.integers(1 - SIZE, SIZE - 1))), ids))
    return made


def trace_of(made, times=None):
    times = times or range(len(made))
    rows = [row(*prompt, time) for prompt, time in zip(made, times, strict=True)]
    return read_trace(pa.Table.from_pylist(rows), block_size=SIZE)


@given(prompts())
def test_blocks_are_equal_just_where_their_prefixes_are(made):
    trace = trace_of(made)
    check_invariants(trace)
    ((_, numbers),) = block_numbers(trace)
    triples = {
        (tuple(ids[: depth + 1]), block, numbers.split()[request][depth])
        for request, (_, ids) in enumerate(made)
        for depth, block in enumerate(blocks_of(trace, request))
    }
    assert all(len(set(names)) == len(triples) for names in zip(*triples, strict=True))
    assert contents(recut(trace)) == contents(trace)


@given(prompts(), st.booleans())
def test_the_ceiling_equals_a_set_of_prefixes(made, partial_blocks):
    hits = ceiling_blocks(trace_of(made).prompts(partial_blocks))
    assert hits.tolist() == naive_ceiling(made, SIZE, partial_blocks)


@settings(max_examples=50)
@given(prompts(), st.data())
def test_unsorted_rows_give_the_stably_sorted_trace(made, data):
    times = data.draw(st.lists(st.integers(0, 5), min_size=len(made), max_size=len(made)))
    order = sorted(range(len(made)), key=times.__getitem__)
    in_order = trace_of([made[index] for index in order], sorted(times))
    assert contents(trace_of(made, times)) == contents(in_order)


@settings(max_examples=50)
@given(prompts())
def test_last_uses_equal_a_table_of_blocks(made):
    trace = trace_of(made)
    last_user, expected = {}, set()
    for request in range(len(trace)):
        for block in blocks_of(trace, request):
            if block in last_user:
                expected.add((request, last_user[block], block[1]))
            last_user[block] = request
    stretches = last_uses(trace.tree.start, *crossings(*trace.tree, trace.chain, trace.id_count))
    found = [
        (a, b, d) for a, b, low, high in zip(*stretches, strict=True) for d in range(low, high)
    ]
    assert sorted(found) == sorted(expected)


def test_forks_are_found_among_thousands_that_are_numbered_as_they_appear():
    dice, made, fresh = random.Random(0), [(5, [0])], 1
    for _ in range(5000):
        ids = dice.choice(made)[1][: dice.choice([0, 1, 1, 2, 9])]
        ids += range(fresh, fresh + 2) if dice.random() < 0.8 else [dice.randrange(fresh)]
        made.append((len(ids) * SIZE, ids))
        fresh += 2
    assert ceiling_blocks(trace_of(made).prompts(False)).tolist() == naive_ceiling(
        made, SIZE, False
    )


def test_a_long_conversation_crosses_few_chains():
    turns = [(SIZE * turn + 1, [*range(turn), -turn]) for turn in range(1, 700)]
    trace = trace_of(turns)
    request, _, _ = crossings(*trace.tree, trace.chain, trace.id_count)
    assert np.bincount(request).max() == 2
    assert ceiling_blocks(trace.prompts(False)).tolist() == list(range(699))


def test_a_trace_pickles():
    trace = trace_of([(9, [1, 2]), (9, [1, 3])])
    assert contents(pickle.loads(pickle.dumps(trace))) == contents(trace)


@pytest.mark.parametrize("seed", range(30))
def test_ids_that_mostly_count_up_give_the_naive_ceiling(read, seed):
    rng, prompts, fresh = random.Random(seed), [[0]], 1
    for _ in range(80):
        earlier = rng.choice(prompts)
        ids = earlier[: rng.randint(0, len(earlier))]
        for _ in range(rng.randint(1, 3)):
            # Now and then an old id turns up under another parent.
            ids.append(fresh if rng.random() < 0.8 else rng.randrange(fresh))
            fresh += 1
        prompts += [ids, ids[: rng.randint(1, len(ids))]]
    trace = read([row(4 * len(ids) + 1, ids) for ids in prompts], block_size=4)
    seen, expected = set(), 0
    for ids in prompts:
        blocks = {tuple(ids[: depth + 1]) for depth in range(len(ids))}
        expected += len(blocks & seen)
        seen |= blocks
    assert hit_blocks(trace) == expected
