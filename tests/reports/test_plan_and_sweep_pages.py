"""What the pages of a plan and of a sweep say."""

import json
import shlex

import pytest

from kvreplay.report.html.page import write_report
from kvreplay.words import formatting
from reports.folders import Page, summary_in


def page_of(figures, folder):
    (folder / "summary.json").write_text(json.dumps(figures))
    html = write_report(folder).read_text(encoding="utf-8")
    assert [word for word in ("NaN", "nan%", "undefined", "Infinity") if word in html] == []
    return Page(folder)


def test_a_plans_page_leads_with_the_winner(plan_folder):
    plan, page = summary_in(plan_folder), Page(plan_folder)
    assert page.texts("h1") == [f"{plan['winner']['gpus']} × h100 is enough for this traffic."]
    assert plan["sentence"] in page.texts("header")[0]
    proof = [step["line"] for step in plan["proof"]["steps"]]
    assert page.texts("code") == [plan["command"], *proof, plan["winner"]["command"]]
    tips = page.texts("title")
    assert all(f"{c['name']}: {c['slo_attainment']:.1%}" in tips for c in plan["frontier"])


def test_without_a_winner_an_overloaded_deployment_does_not_lead(plan_folder, tmp_path, no_charts):
    plan = summary_in(plan_folder) | {"winner": None}
    plan["colocated"] |= {"slo_attainment": 0.9, "overloaded": True, "meets_slo": False}
    plan["pd"] |= {"slo_attainment": 0.8, "overloaded": False, "meets_slo": False}
    assert page_of(plan, tmp_path).texts("code")[-1] == plan["pd"]["command"]


def test_without_a_winner_the_page_leads_with_what_the_search_found_closest(
    plan_folder, tmp_path, no_charts
):
    plan, misses = summary_in(plan_folder) | {"winner": None}, {"meets_slo": False}
    plan["colocated"] |= misses | {"slo_attainment": 0.94, "worst_attainment": 0.6}
    plan["pd"] |= misses | {"slo_attainment": 0.9, "worst_attainment": 0.8}
    assert page_of(plan, tmp_path).texts("code")[-1] == plan["pd"]["command"]


@pytest.mark.parametrize("kind", ["plan", "sweep"])
def test_the_command_on_the_page_gives_the_same_summary(
    cli, plan_folder, sweep_folder, no_charts, kind
):
    folder = {"plan": plan_folder, "sweep": sweep_folder}[kind]
    expected, html = summary_in(folder), (folder / "report.html").read_bytes()
    outcome = cli(*shlex.split(Page(folder).texts("code")[0])[1:], "--json", "--workers", 1)
    (folder / "report.html").write_bytes(html)  # a sweep's command saves there again
    assert json.loads(outcome.out) == expected


def test_headroom_that_never_ends_has_no_exponent(plan_folder, tmp_path, no_charts):
    plan = summary_in(plan_folder)
    plan["winner"]["headroom"] = {"holds_at": 1000.0, "breaks_at": None}
    assert "over 1,000×" in page_of(plan, tmp_path).text


def test_a_plan_that_nothing_meets_says_why(cli, chat_trace, tmp_path):
    options = ["--gpus", 1, "--slo-ttft", "1us", "--workers", 1, "--out", tmp_path]
    cli("plan", chat_trace, *options)
    page = page_of(summary_in(tmp_path), tmp_path)
    assert page.texts("h1") == ["Nothing in the search meets the target."]
    assert summary_in(tmp_path)["sentence"] in page.texts("header")[0]
    assert "chosen" not in page.text


def test_a_plan_shows_what_the_cost_models_error_would_change(plan_folder, tmp_path, no_charts):
    plan = summary_in(plan_folder)
    case = {"prefill_factor": 1.25, "decode_factor": 1.1, "slo_attainment": 0.5, "cheapest": None}
    plan["sensitivity"] = [case | {"direction": "slower", "meets_slo": False, "survives": False}]
    page = page_of(plan, tmp_path)
    assert "it takes from 2 to more than" in page.texts("header")[0]
    (row,) = (row for row in page.texts("tr") if "Steps are slower" in row)
    assert all(part in row for part in ("changes", "1.25×", "1.10×", "50.0%"))


def test_a_sweeps_page_has_each_point_and_each_failure(sweep_folder):
    sweep, page = summary_in(sweep_folder), Page(sweep_folder)
    assert sweep["sentence"] in " ".join(page.texts("header")[0].split())
    assert "first token comes within 2 s" in page.text
    assert sweep["failed"] == 2
    assert len(page.texts("tr")) == sweep["points"] + len(page.texts("table"))
    assert all(row["error"] in page.texts("td") for row in sweep["rows"] if row["error"])
    for row in (row for row in sweep["rows"] if row["best"]):
        place = f"speedup {row['options']['speedup']}, {row['options']['gpus']}"
        assert f"{place}: {formatting.latency(row['ttft_p99_ms'])}" in page.texts("title")


def test_a_large_sweep_is_drawn_as_ranges(sweep_folder, tmp_path):
    sweep = summary_in(sweep_folder)
    row = next(row for row in sweep["rows"] if row["best"])
    sweep["grid"] = {"gpus": list(range(1, 101)), "seed": list(range(50))}
    sweep["rows"] = [
        row
        | {"point": n, "options": {"gpus": 1 + n // 50, "seed": n % 50}, "slo_attainment": n / 5e3}
        for n in range(5000)
    ]
    page = page_of(sweep, tmp_path)
    assert page.texts("h1") == [
        "From 0.0% to 99.98% of requests meet the SLO, and gpus matters most."
    ]
    assert "on average: gpus 99.0, seed 1.0." in page.text
    assert "100: 99.0% to 99.98%" in page.texts("title")
    assert "These are the best 200 of 5,000" in page.text
    assert (tmp_path / "report.html").stat().st_size < 500_000


def test_a_sweep_in_which_every_point_failed_has_a_page(sweep_folder, tmp_path):
    sweep = summary_in(sweep_folder)
    sweep["rows"] = [row for row in sweep["rows"] if row["error"]]
    assert page_of(sweep, tmp_path).texts("h2")[-2] == "What failed?"


def test_a_plans_tiles_say_what_headroom_and_prices_mean(plan_folder):
    text = Page(plan_folder).text
    assert "the planned speed" not in text
    assert "an hour, in the currency of --price" in text
