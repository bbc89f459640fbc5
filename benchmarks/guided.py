"""How often the guided search misses the exhaustive one's cost, on larger spaces than the tests'.

python benchmarks/guided.py FIRST_SEED END_SEED
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from kvreplay.search.plan import guided
from kvreplay.search.plan.exhaustive import ExhaustiveSearch
from planning.random_spaces import random_space, winner_by

USUAL_EFFORT = guided.NEIGHBOUR_REQUESTS


def excess(seed: int) -> list[float]:
    """Of the guided cost over the least: as usual, and with the few checks of a long trace."""
    rows, options = random_space(seed, requests=300, gpus=16)
    proved, found = winner_by(ExhaustiveSearch, rows, options), []
    for guided.NEIGHBOUR_REQUESTS in (USUAL_EFFORT, 0):
        found.append(winner_by(guided.GuidedSearch, rows, options))
    if proved is None:
        return [0.0, 0.0]
    return [float(each[0] / proved[0] - 1) if each else float("inf") for each in found]


if __name__ == "__main__":
    with ProcessPoolExecutor() as pool:
        results = list(pool.map(excess, seeds := range(*map(int, sys.argv[1:3]))))
    for name, each in zip(
        ("usual effort", "least effort"), zip(*results, strict=True), strict=True
    ):
        misses = {seed: f"{over:.0%}" for seed, over in zip(seeds, each, strict=True) if over}
        print(f"{name}: {len(each) - len(misses)} of {len(each)} agree; dearer, by seed: {misses}")
