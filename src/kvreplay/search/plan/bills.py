"""What a plan costs, and what each cache tier saves."""

from collections.abc import Sequence

from kvreplay.evaluate.api import HOURS_A_MONTH, span_s
from kvreplay.experiment.caches import TierChoice
from kvreplay.search.plan.periods import covers_a_day
from kvreplay.search.plan.search import Found, Search
from kvreplay.search.plan.summary import Bill, Candidate, Period, TierWorth


def bill_of(hourly: float | None, following: float | None = None) -> Bill | None:
    if hourly is None:
        return None
    return Bill(
        price_per_hour=hourly,
        price_per_month=HOURS_A_MONTH * hourly,
        following_per_hour=following,
        following_per_month=following and HOURS_A_MONTH * following,
    )


def following_hourly(search: Search, winner: Found, periods: Sequence[Period]) -> float | None:
    """The mean price if replicas follow the load. The least deployment stays up when idle."""
    if not (periods and periods[0].price_per_hour and covers_a_day(search.traffic)):
        return None
    sizes = search.space.designs[winner.point.design].sizes
    layouts = sizes.within(winner.cost) if sizes.whole else []
    least = float(min(map(sizes.cost, layouts), default=sizes.cost(sizes.smallest)))
    extra = (((each.price_per_hour or 0) - least) * (each.end_s - each.start_s) for each in periods)
    return least + sum(extra) / span_s(search.traffic)


def tier_worth(
    name: str, chosen: TierChoice | None, winner: Candidate, without: Candidate | None
) -> TierWorth:
    saved = None
    if without and without.price_per_hour is not None and winner.price_per_hour is not None:
        saved = without.price_per_hour - winner.price_per_hour
    return TierWorth(
        name=name,
        spec=chosen and chosen.spec,
        size=chosen and chosen.size_words,
        gpus_without=without.gpus if without else None,
        gpus_saved=without.gpus - winner.gpus if without else None,
        saved_per_hour=saved,
        saved_per_month=saved and HOURS_A_MONTH * saved,
    )
