"""Whether the choice stands if the cost model is out by its measured error."""

from typing import Literal

from kvreplay.experiment.target import ALL
from kvreplay.search.plan.choices import candidate
from kvreplay.search.plan.describe import attained
from kvreplay.search.plan.scaling import Factors
from kvreplay.search.plan.search import Found, Search
from kvreplay.search.plan.summary import Sensitivity
from kvreplay.search.plan.trials import Trial

_MOST_SHORTFALL = 0.9  # a prediction can be 100% too long, but not 100% too short


def sensitivity(search: Search, winner: Found) -> list[Sensitivity]:
    scenario = search.space.designs[winner.point.design].scenario
    if scenario.experiment.cost_plugin:  # a plug-in's error is unknown
        return []
    errors = scenario.margin([winner.point.layout], search.traffic.reuses_prefixes)
    slower = Factors(*(1 / (1 - min(error, _MOST_SHORTFALL)) for error in errors))
    faster = Factors(*(1 / (1 + error) for error in errors))
    cases, point = [slower, faster], winner.point
    attempts = search.attempts([Trial(point, ALL, factors) for factors in cases])
    again = search.found((point, each) for each in attempts)
    directions: list[Literal["slower", "faster"]] = ["slower", "faster"]
    return [
        Sensitivity(
            direction=direction,
            prefill_factor=factors.prefill,
            decode_factor=factors.decode,
            slo_attainment=float(1 - own.score.missed),
            meets_slo=search.meets(own),
            survives=search.meets(own) and (cheapest is None or cheapest.cost >= winner.cost),
            cheapest=cheapest and candidate(search, cheapest),
        )
        for direction, factors, own, cheapest in zip(
            directions, cases, again, search.cheapest(cases), strict=True
        )
    ]


def robustness(search: Search, cases: list[Sensitivity]) -> str:
    if not cases:
        return "The choice was not tested against the plug-in cost model's error, which is unknown."
    verdict = (
        "survives" if all(c.survives for c in cases) else "is too close to call: it depends on"
    )
    sentences = [f"The choice {verdict} the cost model's measured error."]
    for case in cases:
        sentence = (
            f"If {case.direction} (prefill takes {case.prefill_factor:.2f} and decode "
            f"{case.decode_factor:.2f} times as long), it attains "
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
