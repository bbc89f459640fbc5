"""What is needed if the cost model is out by its measured error."""

from functools import cache
from typing import Literal

from kvreplay.cost.accuracy import Stretch
from kvreplay.evaluate.stretch import stretch_of
from kvreplay.experiment.target import ALL
from kvreplay.search.plan.choices import candidate
from kvreplay.search.plan.describe import attained
from kvreplay.search.plan.search import Found, Search
from kvreplay.search.plan.summary import Sensitivity
from kvreplay.search.plan.trials import Trial


def sensitivity(search: Search, winner: Found, batch: int) -> list[Sensitivity]:
    """Each design is stretched by its own error, at the winner's largest `batch`."""
    designs, point = search.space.designs, winner.point
    if designs[point.design].scenario.experiment.cost_plugin:  # a plug-in's error is unknown
        return []

    @cache
    def stretch(design: int) -> Stretch:
        own = designs[design]
        return stretch_of(search.traffic, own.scenario, own.sizes.smallest, batch)

    factors = stretch(point.design)[::-1]
    again = search.found(
        (point, e) for e in search.attempts([Trial(point, ALL, f) for f in factors])
    )
    cheapest = search.cheapest([lambda n: stretch(n).slow, lambda n: stretch(n).fast])
    directions: list[Literal["slower", "faster"]] = ["slower", "faster"]
    return [
        Sensitivity(
            direction=direction,
            prefill_factor=factor,
            decode_factor=factor,
            slo_attainment=float(1 - own.score.missed),
            meets_slo=search.meets(own),
            survives=search.meets(own) and (best is None or best.cost >= winner.cost),
            cheapest=best and candidate(search, best),
        )
        for direction, factor, own, best in zip(directions, factors, again, cheapest, strict=True)
    ]


def robustness(search: Search, cases: list[Sensitivity]) -> str:
    if not cases:
        return "The choice was not tested against the plug-in cost model's error, which is unknown."
    sentences = []
    for case in cases:
        sentence = (
            f"If its steps take {case.decode_factor:.2f} times as long, the choice attains "
            f"{attained(search, case.slo_attainment)}"
        )
        if not case.meets_slo and case.slo_attainment >= search.target.attainment:
            sentence += ", but overloaded,"
        if case.survives:
            sentence += " and is still the cheapest."
        elif case.cheapest is None:
            sentence += f" and fails, as does all else tried within {search.space.most_gpus} GPUs."
        elif case.meets_slo:
            sentence += f", and a cheaper deployment is enough: {case.cheapest.name}."
        else:
            sentence += f" and fails; the cheapest is then {case.cheapest.name}."
        sentences.append(sentence)
    return " ".join(sentences)
