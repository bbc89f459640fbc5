import pytest

import kvreplay
from planning.tenths import TENTHS, requests_at

# Colocated, a burst's TTFTs are 0.1 and 0.2 s. Under 1p1d the first token takes a decode step too,
# so they are 0.2, 0.3, 0.4 and 0.5 s: 10 of these 20 meet the SLO.
BURSTS = requests_at(range(100, 105), each=4, kind="bursts")
# Two long replies hold both colocated replicas, and the six requests behind them wait: 2 of 8.
BLOCKED = [
    *requests_at([0, 0.5], output=40, kind="blocked"),
    *requests_at([1, 1.2, 1.4, 1.6, 1.8, 2], kind="blocked"),
]
TWO_LAYOUTS = TENTHS | {"gpus": 2, "layout": ["colocated", "1p1d"], "slo_tpot": "1s"}
TWO_LAYOUTS |= {"slo_ttft": "350ms", "decode_max_seqs": 8}


def test_layouts_are_ranked_by_all_their_requests():
    summary = kvreplay.run(BLOCKED + BURSTS, **TWO_LAYOUTS).summary
    assert [each.judged_attainment for each in summary.serving] == [22 / 28, 18 / 28]
    assert summary.verdict.layout == "colocated"


@pytest.mark.parametrize(
    ("options", "group"),
    [({"class_by": "kind"}, "5 min of any class"), ({"window": "1min"}, "60 s")],
)
def test_with_classes_or_windows_they_are_ranked_by_the_worst(options, group):
    summary = kvreplay.run(BLOCKED + BURSTS, **TWO_LAYOUTS | options, attainment=0.5).summary
    assert [each.slo_attainment for each in summary.serving] == [22 / 28, 18 / 28]
    assert [each.judged_attainment for each in summary.serving] == [2 / 8, 10 / 20]
    assert summary.verdict.sentence.startswith(
        f"1p1d is better: in its worst {group}, 50.0% meet the SLO, against 25.0% with colocated"
    )


@pytest.mark.parametrize(("attainment", "judged"), [(0.875, 2 / 8), (0.9, 22 / 28)])
def test_a_window_in_which_one_miss_is_too_many_goes_with_the_next(attainment, judged):
    options = TWO_LAYOUTS | {"window": "1min", "attainment": attainment}
    assert kvreplay.run(BLOCKED + BURSTS, **options).summary.serving[0].judged_attainment == judged


def test_a_sweep_shows_the_figure_that_it_ranks_by():
    options = TWO_LAYOUTS | {"window": "1min", "attainment": 0.5}
    sweep = kvreplay.sweep({"traces": BLOCKED + BURSTS, "options": options}, workers=1)
    assert sweep.table["judged_attainment"].to_list() == [2 / 8, 10 / 20]
    assert sweep.summary.sentence.startswith("The best SLO attainment is 50.0% in the worst 60 s")
