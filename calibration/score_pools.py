"""Scores the KV pool's memory rule against the pools that engines logged.

python calibration/score_pools.py ../shared/measurements
"""

import csv
import itertools
import statistics
import sys
from pathlib import Path
from unittest import mock

from kvreplay.cost import memory
from kvreplay.cost.deployment import deploy, deploy_on
from kvreplay.cost.options import HardwareOptions

MIB, GIB = 2**20, 2**30
# What is tried for each estimate, when it is chosen again without one source.
CHOICES = {
    "_CONTEXT_BYTES": [0.5 * GIB, 1 * GIB, 1.5 * GIB],
    "_COMMUNICATION_BYTES": [0.5 * GIB, 1 * GIB, 1.5 * GIB, 2 * GIB],
    "_WORKSPACE_BYTES": [0.25 * GIB, 0.5 * GIB, 0.75 * GIB, 1 * GIB],
    "_GRAPH_LAYER_BYTES": [4 * MIB, 8 * MIB, 12 * MIB, 16 * MIB],
    "_LOGIT_BYTES": [10, 14, 18, 22, 26],
}


def deployment_of(row):
    words = row["flags"].split()
    flags = {w[2:].replace("-", "_"): v for w, v in zip(words[::2], words[1::2], strict=True)}
    given = {name: row[name] for name in ("model", "gpu", "tp")}
    given |= {"engine": row["engine"].split()[0], "gpu_memory_utilization": row["utilization"]}
    return deploy(HardwareOptions.take(given | flags))


def errors(rows, deployments):
    fresh = [deploy_on(each.model, each.gpu, each.options) for each in deployments]
    return [
        max(0, each.free_bytes) / each.kv_bytes_per_token / int(row["engine_tokens"]) - 1
        for row, each in zip(rows, fresh, strict=True)
    ]


def median(found):
    return statistics.median(map(abs, found))


def left_out_errors(rows, deployments):
    """Each row's, with the values that give the least median error on the other sources."""
    tried = []
    for values in itertools.product(*CHOICES.values()):
        with mock.patch.multiple(memory, **dict(zip(CHOICES, values, strict=True))):
            tried.append(errors(rows, deployments))
    sources = [row["source"].split()[0] for row in rows]

    def best_without(source):
        others = [index for index, other in enumerate(sources) if other != source]
        return min(tried, key=lambda found: median(found[index] for index in others))

    best = {source: best_without(source) for source in set(sources)}
    return [best[source][index] for index, source in enumerate(sources)]


def main(measurements):
    with (measurements / "kv_pools.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if int(row["engine_tokens"])]
    deployments = [deployment_of(row) for row in rows]
    shipped, left_out = errors(rows, deployments), left_out_errors(rows, deployments)
    print("| source | engine | model | TP | error | with its source left out | warned |")
    print("|---|---|---|--:|--:|--:|---|")
    for row, each, error, unseen in zip(rows, deployments, shipped, left_out, strict=True):
        cells = [row["source"].split()[0], row["engine"], row["model"], row["tp"]]
        cells += [f"{error:+.1%}", f"{unseen:+.1%}", "yes" if each.pool_is_in_doubt else ""]
        print(f"| {' | '.join(cells)} |")
    print(f"| median | | | | {median(shipped):.1%} | {median(left_out):.1%} | |")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
