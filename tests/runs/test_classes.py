"""Users' own columns, and classes of request."""

import csv
import json

import numpy as np
import polars as pl
import pytest

import kvreplay

ROWS = [
    {"timestamp": 1000 * (7 * n % 20), "input_length": 1024, "output_length": 5}
    | {"hash_ids": [n, 100 + n], "tenant": ["paid", "=free", None][n % 3], "number": n}
    | {"share": n / 4 if n else 0, "is_odd": n % 2 == 1, "zip": f"0{n}"}
    for n in range(20)
]
KEPT = ["tenant", "number", "share", "is_odd", "zip"]


def write(path):
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    elif path.suffix == ".parquet":
        pl.DataFrame(ROWS, strict=False).write_parquet(path)
    else:
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, ROWS[0])
            writer.writeheader()
            writer.writerows(ROWS)
    return path


def tags_follow_their_rows(requests, source="source_row"):
    expected = [{name: ROWS[row][name] for name in KEPT} for row in requests[source]]
    return requests.select(KEPT).to_dicts() == expected


@pytest.mark.parametrize("name", ["t.jsonl", "t.csv", "t.parquet", None])
def test_kept_columns_go_through_sorting_and_growth_with_their_types(tmp_path, name):
    source = write(tmp_path / name) if name else ROWS
    requests = kvreplay.run(source, keep=KEPT, growth=2.5, layout="none").requests
    assert requests.height == 50
    assert tags_follow_their_rows(requests)
    assert requests.select(KEPT).dtypes == [pl.String, pl.Int64, pl.Float64, pl.Boolean, pl.String]


@pytest.mark.parametrize("out", ["out.parquet", "out.jsonl"])
def test_convert_keeps_them(cli, tmp_path, out):
    flags = [word for name in KEPT for word in ("--keep", name)]
    assert cli("convert", write(tmp_path / "t.jsonl"), *flags, "--out", tmp_path / out).status == 0
    again = {} if out.endswith("parquet") else {"keep": KEPT}
    requests = kvreplay.run(tmp_path / out, layout="none", **again).requests
    assert tags_follow_their_rows(requests, "number")


def test_a_column_with_one_of_our_names_is_kept_beside_ours(cli, tmp_path):
    (tmp_path / "t.jsonl").write_text(json.dumps(ROWS[0] | {"request": "a", "session_id": "s"}))
    flags = ["--keep", "request", "--keep", "session_id", "--out", tmp_path / "t.parquet"]
    assert cli("convert", tmp_path / "t.jsonl", *flags).status == 0
    row = kvreplay.run(tmp_path / "t.parquet", layout="none").requests.row(0, named=True)
    assert (row["request"], row["tag_request"], row["session_id"]) == (0, "a", "s")


def test_plugins_see_tags_turns_and_block_ids(demo_path):
    class Router(kvreplay.Router):
        def __init__(self):
            self.seen = []

        def route(self, request, replicas):
            self.seen.append(request)
            return 0

    class Policy(kvreplay.EvictionPolicy):
        def rank(self, prefix):
            self.last = prefix
            return 0

    options = {"router": Router, "cache": Policy, "keep": "session_id", "layout": "colocated"}
    result = kvreplay.run(demo_path, **options)
    ran, requests = result.plugins["colocated"], result.requests
    seen, prefix = ran["router"].seen, ran["cache"][0].last
    assert [each.tags["session_id"] for each in seen] == requests["session_id"].to_list()
    turns = requests.select(pl.int_range(pl.len()).over("conversation")).to_series()
    assert [each.turn for each in seen] == turns.to_list()
    assert prefix.tags == seen[prefix.request].tags
    assert prefix.conversation == seen[prefix.request].conversation
    rows = [json.loads(line) for line in demo_path.read_text().splitlines()]
    pairs = {
        (ours, tuple(rows[row]["hash_ids"][: depth + 1]))
        for each, row in zip(seen, requests["source_row"], strict=True)
        for depth, ours in enumerate(each.block_ids)
    }
    assert len(pairs) == len(dict(pairs)) == len({theirs for _, theirs in pairs}) > 1000
    assert np.bincount([ours % 8 for ours, _ in pairs]).min() > len(pairs) / 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"keep": "tenat"},
            "--keep, --where or --class-by tenat: no such column.*Did you mean 'tenant'",
        ),
        ({"class_": "paid:ttft=1s"}, "--class needs --class-by"),
        ({"class_by": "tenant", "class_": "payd:ttft=1s"}, "Did you mean 'paid'"),
        ({"class_by": "tenant", "class_": "paid:ttf=1s"}, "Did you mean 'ttft'"),
        ({"class_by": "tenant", "class_": "paid:priority=high"}, "a whole number for priority"),
        ({"class_by": "tenant", "class": ["paid:ttft=1", "paid:tpot=1"]}, "given twice"),
        ({"fail": "5s"}, "expected TIME:REPLICA"),
        ({"fail": "5s:8"}, "colocated has replicas 0 to 7"),
        ({"autoscale": "min=3,max=2"}, "min is 3, and max only 2"),
        ({"autoscale": "target=2"}, "--autoscale target: expected"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(kvreplay.KvreplayError, match=message):
        kvreplay.run(ROWS, **options)


def test_a_trace_that_was_read_without_the_column_says_so():
    with pytest.raises(kvreplay.UsageError, match="read without 'tenant'"):
        kvreplay.run(kvreplay.read_trace(ROWS), class_by="tenant")


BUSY = [
    {"timestamp": 120 * n, "input_length": 3000, "output_length": 20}
    | {"tenant": "free" if n % 25 else "paid"}
    for n in range(200)
]


def test_classes_have_their_own_figures_and_priority_helps_the_first(cli, tmp_path):
    def run(*classes):
        return kvreplay.run(BUSY, gpus=1, class_by="tenant", class_=classes)

    equal, ranked = run(), run("free:priority=1,ttft=1h,tpot=1s")
    layout, joined = (
        ranked.summary.serving[0],
        ranked.requests.join(ranked.latencies["colocated"], "request"),
    )
    for name, each in layout.classes.items():
        own = joined.filter(tenant=name)
        assert (each.completed, each.slo_attainment) == (own.height, own["met_slo"].mean())
        assert each.ttft_ms.mean == pytest.approx(own["ttft_ms"].mean())
    assert layout.classes["free"].slo_attainment == 1
    assert (
        layout.classes["paid"].ttft_ms.p99
        < equal.summary.serving[0].classes["paid"].ttft_ms.p50 / 2
    )
    kvreplay.save(ranked, tmp_path / "out")
    assert "paid" in (tmp_path / "out/report.html").read_text().partition("Assumptions")[0]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, BUSY)))
    flags = [*ranked.command.split()[3:], "--details"]
    assert "\npaid" in cli("run", tmp_path / "t.jsonl", *flags).out.replace("colocated  ", "")


def test_a_plan_meets_the_target_in_each_class():
    def winner(**options):
        fixed = {"gpus": 8, "tp": 1, "layout": "colocated", "router": "round-robin", "workers": 1}
        return kvreplay.plan(BUSY, slo_tpot="1s", **fixed, **options).summary.winner

    strict = winner(class_by="tenant", class_="paid:tpot=10ms")
    assert strict.gpus > winner().gpus  # though the paid are only 4% of the requests
    assert min(each.slo_attainment for each in strict.serving.classes.values()) >= 0.95
    again = kvreplay.run(BUSY, **strict.options).summary.serving[0]
    assert again.classes == strict.serving.classes


@pytest.mark.parametrize(
    ("cells", "named", "classes"),
    [
        (["NA", "EU", "", "none"], "NA", {"NA", "EU", "(none)", "none"}),
        (["1.1", "1.10", "2"], "2", {"1.1", "1.10", "2"}),
        (["1.5", "NA", "2"], "2", {"1.5", "none", "2.0"}),
    ],
)
def test_distinct_cells_are_distinct_classes(tmp_path, cells, named, classes):
    lines = ["timestamp,input_length,output_length,of", *(f"0,10,2,{cell}" for cell in cells)]
    (path := tmp_path / "t.csv").write_text("\n".join(lines))
    result = kvreplay.run(path, class_by="of", class_=f"{named}:ttft=7s", layout="colocated")
    found = result.summary.serving[0].classes
    assert set(found) == classes
    assert [each.slo_ttft_ms for each in found.values()].count(7000) == 1


def test_a_request_can_be_a_key_or_on_a_heap_and_shows_only_its_own_fields():
    class Keeps(kvreplay.Router):
        def __init__(self):
            self.seen = []

        def route(self, request, replicas):
            self.seen.append(request)
            return 0

    seen = (
        kvreplay.run(ROWS, keep="number", router=Keeps, layout="colocated")
        .plugins["colocated"]["router"]
        .seen
    )
    assert (sorted(seen), len(set(seen))) == (seen, len(seen))
    own = kvreplay.Request(7, 1.5, 100, 10, conversation=2)
    assert (
        repr(own)
        == "Request(request=7, arrival_s=1.5, input_tokens=100, output_tokens=10, conversation=2)"
    )
    assert (own.tags, own.turn, own.block_ids) == ({}, 0, ())
