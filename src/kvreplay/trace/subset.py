"""Some of a trace's requests, as a trace."""

from dataclasses import replace

import numpy as np

from kvreplay.arrays import Bools, Ints
from kvreplay.trace.blocks import recut
from kvreplay.trace.conversations import numbered_by_first_row
from kvreplay.trace.model import NONE, Trace


def take(trace: Trace, requests: Ints) -> Trace:
    """These requests, which must be in order of arrival. Time starts again from the first."""
    new_number = np.full(len(trace) + 1, NONE)  # the extra one is what NONE indexes
    new_number[requests] = np.arange(len(requests))
    previous = new_number[trace.previous_turn[requests]]
    return recut(
        replace(
            trace,
            arrival_ns=trace.arrival_ns[requests] - trace.arrival_ns[requests[0]],
            input_tokens=trace.input_tokens[requests],
            output_tokens=trace.output_tokens[requests],
            id_count=trace.id_count[requests],
            chain=trace.chain[requests],
            conversation=numbered_by_first_row(trace.conversation[requests]),
            previous_turn=previous,
            think_ns=np.where(previous == NONE, NONE, trace.think_ns[requests]),
        )
    )


def sample_groups(group: Ints, share: float, generator: np.random.Generator) -> Bools:
    """Whether each request is in a random `share` of the groups, which are numbered from 0."""
    count = int(group.max()) + 1
    chosen: Bools = generator.permutation(count) < round(share * count)
    return chosen[group]
