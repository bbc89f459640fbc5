"""What a log saw happen is kept beside its requests, and never stops a read."""

import json

import pytest

import kvreplay
from kvreplay.errors import UsageError
from kvreplay.library.reading import read_trace
from kvreplay.trace.tools.grow import grow
from traces.helpers import contents, row
from traces.samples import EPOCH_MS, chat, dynamo, subagent, turn, weka

RECORDED = [
    row(1100, [0, 1, 4], 9000, ttft_ms=None, e2e_ms=70, cached_tokens=1024, replica=7),
    row(1100, [0, 1, 2], 0, ttft_ms=12.345678, e2e_ms=90.5, cached_tokens=0, replica="b"),
    row(600, [0, 3], 5000, ttft_ms=8, e2e_ms=None, cached_tokens=None, replica=None),
    row(600, [0, 5], 9500, ttft_ms=9, e2e_ms=10, cached_tokens=512, replica="7"),
]
OBSERVED = {
    "ttft_ms": [12.345678, 8, None, 9],
    "e2e_ms": [90.5, None, 70, 10],
    "cached_tokens": [0, None, 1024, 512],
    "replica": ["b", None, "7", "7"],
}


def test_the_four_fields_are_taken_unasked_and_sorted_with_their_rows(read):
    trace = read(RECORDED)
    assert trace.observations() == OBSERVED
    assert (trace.observed_replica.tolist(), trace.replica_names) == ([0, -1, 1, 1], ("b", "7"))
    assert trace.warnings == ()


def test_a_column_of_nulls_is_no_observation(read):
    trace = read([row(600, [0, 1], ttft_ms=None, replica=None)])
    assert (trace.observed_ttft_ns, trace.observed_replica, trace.replica_names) == (None, None, ())


@pytest.mark.parametrize(
    ("name", "options", "ms"),
    [("wait_s", {}, 20_000), ("wait", {}, 20), ("wait", {"time_unit": "s"}, 20_000)],
)
@pytest.mark.parametrize("field", ["ttft_ms", "e2e_ms", "duration"])
def test_units_are_those_of_other_durations(read, field, name, options, ms):
    trace = read([row(600, [0, 1], **{name: 20})], column={field: name}, **options)
    assert list(trace.observations().values()) == [[ms]]


def test_duration_is_another_name_for_e2e_ms(read):
    with pytest.raises(UsageError, match="given twice"):
        read(RECORDED, column=["duration=a", "e2e_ms=b"])


@pytest.mark.parametrize("junk", ["soon", -3, [1], {"a": 1}, True, 1e30, "2024-05-31"])
@pytest.mark.parametrize("field", ["ttft_ms", "e2e_ms", "cached_tokens"])
def test_junk_is_unknown_and_named(read, field, junk):
    trace = read([row(1100, [0, 1, 2], **{field: 4}), row(600, [0, 2], 5, **{field: junk})])
    assert trace.observations() == {field: [4, None]}
    (warning,) = trace.warnings
    assert f"line 2: {field} is" in warning


def test_more_cached_tokens_than_the_prompt_has_are_unknown(read):
    trace = read([row(600, [0, 1], cached_tokens=601), row(600, [0, 1], 5, cached_tokens=600)])
    assert trace.observations() == {"cached_tokens": [None, 600]}
    assert "more than the prompt's" in trace.warnings[-1]


def test_a_spreadsheets_observations_do_not_change_how_its_times_are_read(read):
    header = "timestamp;input_length;output_length;ttft_ms;replica;replica\n"
    trace = read(header + "0;5;1;1,5;a;a\n2,5;5;1;1.250;a;a\n")
    assert trace.observations() == {"ttft_ms": [1.5, 1250]}
    assert "'replica' more than once" in trace.warnings[0]
    trace = read(header + "0;5;1;1.5;a;a\n2,5;5;1;1.250;a;a\n")
    assert (trace.duration_s, trace.observations()) == (0.0025, {})


def test_think_time_is_the_gap_less_the_duration_unless_a_delay_states_it(read):
    turns = [(0, 100.4, None), (100, 50, None), (400, 900, None), (500, 900, None), (600, 1, 7)]
    rows = [row(600, [0, 1], ms, session_id=1, e2e_ms=e2e, delay=delay) for ms, e2e, delay in turns]
    trace = read(rows)
    assert trace.previous_turn.tolist() == [-1, 0, 1, 1, 3]
    # The second turn is logged 0.4 ms too early, which comes off the next think time.
    assert trace.think_ns.tolist() == [-1, 0, 249_600_000, 349_600_000, 7 * 10**6]


def test_formats_give_what_they_log(read):
    event = dynamo(EPOCH_MS, 20, [1, 2])
    worker = {"prefill_worker_id": 2**63 + 1, "decode_worker_id": 4}
    event["event"]["request"] |= {"ttft_ms": 30.5, "cached_tokens": 16, "worker": worker}
    assert read([event]).observations() == {
        "ttft_ms": [30.5],
        "e2e_ms": [100],
        "cached_tokens": [16],
        "replica": [str(2**63 + 1)],
    }
    decoder = {"replica": "event.request.worker.decode_worker_id"}
    assert read([event], column=decoder).replica_names == ("4",)
    usage = {"prompt_tokens": 40, "prompt_tokens_details": {"cached_tokens": 32}}
    trace = read([{"messages": chat("hello " * 25), "usage": usage}])
    assert trace.observations() == {"cached_tokens": [32]}


def test_a_subagent_that_starts_in_mid_reply_counts_from_its_parents_request(
    read, cli, save, tmp_path
):
    path = save([weka([turn(0, api_time=30, ttft=1.5), subagent(10, [turn(0)])])])
    trace = read_trace(path)
    assert trace.observations() == {"ttft_ms": [1500, None], "e2e_ms": [30_000, None]}
    assert trace.also_waits.by_request() == {1: [(0, 10 * 10**9, True)]}
    cli("convert", path, "--out", tmp_path / "out.parquet")
    assert contents(read_trace(tmp_path / "out.parquet")) == contents(trace)


@pytest.mark.parametrize("name", ["out.parquet", "out.jsonl"])
def test_they_survive_convert(cli, save, tmp_path, name):
    path, out = save(RECORDED), tmp_path / name
    cli("convert", path, "--out", out)
    assert read_trace(out).observations() == OBSERVED
    cli("convert", path, "--out", out, "--start", "4s", "--end", "9.2s", "--force")
    window = read_trace(out)
    assert window.observations() == {field: values[1:3] for field, values in OBSERVED.items()}
    assert window.replica_names == ("7",)


@pytest.mark.parametrize("factor", [0.9, 2])
def test_a_grown_trace_was_not_observed(read, factor):
    grown = grow(read(RECORDED), factor)
    assert (grown.observations(), grown.replica_names) == ({}, ())


def test_inspect_and_results_show_them(cli, save):
    path = save(RECORDED)
    shown = " ".join(cli("inspect", path).out.split())
    assert "Observed: TTFT of 3 requests; end-to-end time of 3 requests; cached tokens" in shown
    observed = json.loads(cli("inspect", path, "--json").out)["observed"]
    assert (observed["hit_rate"], observed["replicas"]) == (1536 / 2800, {"b": 1, "7": 2})
    frame = kvreplay.run(path, layout="none").requests
    assert {field: frame[f"observed_{field}"].to_list() for field in OBSERVED} == OBSERVED
    plain = kvreplay.run(save([row(600, [0, 1])]), layout="none").requests
    assert not [name for name in plain.columns if name.startswith("observed")]
