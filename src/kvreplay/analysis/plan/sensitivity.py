"""Whether the choice stands if the cost model is out by its measured error."""

from typing import Literal

from kvreplay.analysis.plan.describe import attained, candidate
from kvreplay.analysis.plan.search import Found, Search
from kvreplay.analysis.plan.summary import Sensitivity
from kvreplay.analysis.plan.trials import Factors

_MOST_SHORTFALL = 0.9  # a prediction can be 100% too long, but not 100% too short


def measured_errors(search: Search, winner: Found) -> tuple[float, float] | None:
    """Of TTFT and of TPOT, as fractions of the true times. A plug-in's are unknown."""
    design = search.space.designs[winner.point.design]
    if design.scenario.settings.cost is not None:
        return None
    accuracy = design.scenario.colocated.cost.accuracy
    if design.family == "pd" and accuracy.pd_errors is not None:
        tpot_error, ttft_error = accuracy.pd_errors
        return ttft_error, tpot_error
    return accuracy.ttft_error, accuracy.tpot_error


def sensitivity(search: Search, winner: Found) -> list[Sensitivity]:
    errors = measured_errors(search, winner)
    if errors is None:
        return []
    slower = Factors(*(1 / (1 - min(error, _MOST_SHORTFALL)) for error in errors))
    faster = Factors(*(1 / (1 + error) for error in errors))
    return [_again(search, winner, "slower", slower), _again(search, winner, "faster", faster)]


def _again(
    search: Search, winner: Found, direction: Literal["slower", "faster"], factors: Factors
) -> Sensitivity:
    [score] = search.in_full([winner.point], factors)
    cheapest = search.cheapest(factors)
    return Sensitivity(
        direction=direction,
        prefill_factor=factors.prefill,
        decode_factor=factors.decode,
        slo_attainment=search.attainment(score),
        meets_slo=search.meets(score),
        survives=search.meets(score) and cheapest is not None and cheapest.cost == winner.cost,
        cheapest=cheapest and candidate(search, cheapest),
    )


def robustness(search: Search, cases: list[Sensitivity]) -> str:
    if not cases:
        return "The choice was not tested against the plug-in cost model's error, which is unknown."
    verdict = "survives" if all(case.survives for case in cases) else "depends on"
    sentences = [f"The choice {verdict} the cost model's measured error."]
    for case in cases:
        sentence = (
            f"If {case.direction} (prefill takes {case.prefill_factor:.2f} and decode "
            f"{case.decode_factor:.2f} times as long), it attains "
            f"{attained(search, case.slo_attainment)}"
        )
        if not case.meets_slo and case.slo_attainment >= search.space.asked.own.attainment:
            sentence += ", but overloaded,"
        if case.survives:
            sentence += " and is still the cheapest."
        elif case.cheapest is None:
            sentence += f" and fails, as does all else within {search.space.most_gpus} GPUs."
        elif case.meets_slo:
            sentence += f", and a cheaper deployment is enough: {case.cheapest.name}."
        else:
            sentence += f" and fails; the cheapest is then {case.cheapest.name}."
        sentences.append(sentence)
    return " ".join(sentences)
