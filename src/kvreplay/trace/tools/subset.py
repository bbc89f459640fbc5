"""Some of a trace's requests, as a trace."""

from dataclasses import replace

import numpy as np

from kvreplay.arrays import Bools, Ints, narrowed, numbered_by_first_row
from kvreplay.trace.model import NONE, Trace
from kvreplay.trace.tree.blocks import recut


def take(trace: Trace, requests: Ints) -> Trace:
    """These requests, which must be in order of arrival. Time starts again from the first."""
    new_number = np.full(len(trace), NONE, np.int32)
    new_number[requests] = np.arange(len(requests))
    kept = trace.select(requests, lambda _, named: new_number[named])
    kept = replace(
        kept,
        arrival_ns=kept.arrival_ns - kept.arrival_ns[0],
        start=kept.start and kept.start._replace(ns=kept.start.ns + int(kept.arrival_ns[0])),
        conversation=narrowed(numbered_by_first_row(kept.conversation)),
        lead_in=min(int((requests < trace.lead_in).sum()), len(requests) - 1),
    )
    return recut(kept.with_tidy_observations())


def sample_groups(group: Ints, share: float, generator: "np.random.Generator") -> Bools:
    """Whether each request is in a random `share` of the groups, which are numbered from 0."""
    count = int(group.max()) + 1
    chosen: Bools = generator.permutation(count) < round(share * count)
    return chosen[group]
