"""What a plan costs, what its tiers save, and what an API would charge."""

from collections.abc import Iterator, Sequence

from kvreplay.evaluate.summary import ApiCost
from kvreplay.report.sections.report import Section
from kvreplay.report.tables import Table, table
from kvreplay.search.plan.summary import Bill, PlanSummary, TierWorth
from kvreplay.words.formatting import amount, counted, duration, money, price, share

_API = "What would an API charge?"


def money_sections(plan: PlanSummary) -> Iterator[Section]:
    if plan.bill:
        yield Section("What is the bill?", [bill_sentence(plan.bill)])
    if plan.tiers:
        yield Section("What is a cache tier worth?", list(map(tier_sentence, plan.tiers)))
    winners = [each for each in (plan.winner, *plan.models.values()) if each]
    holds_at = min((each.headroom.holds_at for each in winners if each.headroom), default=None)
    yield from api_sections(plan.api_cost, holds_at)


def bill_sentence(bill: Bill) -> str:
    fixed = (
        f"A fixed fleet costs {price(bill.price_per_hour)} an hour, or "
        f"{money(bill.price_per_month)} a month of 730 hours."
    )
    if bill.following_per_hour is None:
        return fixed
    return (
        f"{fixed} If its replicas follow the load, it costs {price(bill.following_per_hour)} "
        f"an hour, or {money(bill.following_per_month)} a month."
    )


def tier_sentence(tier: TierWorth) -> str:
    if tier.spec is None:
        return f"The {tier.name} tier saves nothing at any size tried, so the plan has none."
    opening = f"{tier.size} of the {tier.name} tier is enough."
    if tier.gpus_saved is None:
        return f"{opening} Without that tier, nothing in the search meets the target."
    saved = counted(tier.gpus_saved, "GPU")
    if tier.saved_per_hour is not None:
        saved += f" and, after its own price, {price(tier.saved_per_hour)} an hour"
        saved += f" or {money(tier.saved_per_month)} a month"
    return f"{opening} It saves {saved}: without it, the plan takes {tier.gpus_without:,}."


def api_sections(bills: Sequence[ApiCost], holds_at: float | None = None) -> Iterator[Section]:
    """`holds_at` is the most load that the plan carries."""
    if not bills:
        return
    best = min(bills, key=lambda each: each.cost)
    monthly = f", or {money(best.price_per_month)} a month" if best.price_per_month else ""
    findings = [
        f"With prompts cached for {duration(best.ttl_s)}, this traffic costs {price(best.cost)}"
        f"{monthly}; with no caching, {price(best.cost_without_caching)}."
    ]
    if load := best.break_even_load:
        cheaper = "fleet" if load < 1 else "API"
        findings.append(
            f"The {cheaper} is cheaper: they break even at {amount(load)} times this load."
        )
        if holds_at and load > max(holds_at, 1):
            findings.append(f"This fleet carries only {amount(holds_at)} times it.")
    yield Section(_API, findings, [_api_table(bills)])


def _api_table(bills: Sequence[ApiCost]) -> Table:
    rows = [
        [
            duration(each.ttl_s),
            share(each.read_tokens / (each.read_tokens + each.written_tokens)),
            price(each.cost),
            price(each.price_per_hour),
            money(each.price_per_month),
        ]
        for each in bills
    ]
    return table(["time to live", "read from cache", "this trace", "an hour", "a month"], rows)
