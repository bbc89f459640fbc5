"""No latency or plan comes of a clock or of outputs that the trace does not have."""

import json

import pyarrow.parquet as pq
import pytest

import kvreplay
from kvreplay.errors import DataError
from traces.helpers import arrivals_s, row, unknown
from traces.samples import EPOCH_MS

CLUSTER = {"model": "llama-3.1-8b", "gpu": "h100", "gpus": 1, "layout": "colocated"}
KNOWN = [row(1100, [0, 1, 2 + n], 1000 * n, 20, ttft_ms=50) for n in range(12)]


def changed(**fields):
    """A value of None takes that field out."""
    rows = (
        one | {name: of and of(n) for name, of in fields.items()} for n, one in enumerate(KNOWN)
    )
    return [{name: value for name, value in one.items() if value is not None} for one in rows]


UNKNOWN = {
    "no times": (changed(timestamp=None), "--rate, --sessions or --concurrency", {"rate": 2}),
    "times that are not read": (
        changed(timestamp=None, when=lambda n: EPOCH_MS + 1000 * n),
        "--column timestamp=when",
        {"column": "timestamp=when"},
    ),
    "seconds": (changed(timestamp=lambda n: n), "--time-unit s", {"time_unit": "s"}),
    "no outputs": (changed(output_length=None), "--only-prefill", {"only_prefill": True}),
    "outputs of 0": (changed(output_length=lambda n: 0), "--only-prefill", {"only_prefill": True}),
}


@pytest.mark.parametrize("case", UNKNOWN)
def test_run_gives_hits_and_says_what_gives_the_rest(cli, save, case):
    rows, advice, answer = UNKNOWN[case]
    summary = kvreplay.run(rows, **CLUSTER).summary
    assert (summary.ceiling.hit_tokens, summary.serving, summary.verdict) == (11 * 1024, [], None)
    assert (
        sum(summary.roofline.prefill.__getattribute__(n) for n in ("compute_bound", "memory_bound"))
        == 12
    )
    outcome = cli("run", save(rows))
    assert outcome.status == 0
    assert advice in outcome.out.partition("No latency is projected")[2]
    assert kvreplay.run(rows, **CLUSTER, **answer).summary.serving[0].completed == 12


@pytest.mark.parametrize("command", [kvreplay.plan, kvreplay.frontier, kvreplay.compare])
@pytest.mark.parametrize("case", UNKNOWN)
def test_the_other_commands_refuse(case, command):
    rows, advice, _ = UNKNOWN[case]
    options = CLUSTER if command is kvreplay.compare else CLUSTER | {"workers": 1}
    with pytest.raises(DataError, match=advice):
        command(rows, **options)


@pytest.mark.parametrize("case", ["no times", "times that are not read", "seconds"])
@pytest.mark.parametrize("load", [{"rate": 2}, {"concurrency": 2}])
def test_a_load_of_the_users_own_needs_no_clock(case, load):
    assert kvreplay.run(UNKNOWN[case][0], **CLUSTER, **load).summary.serving[0].completed == 12


def test_a_rate_does_not_mend_the_unit_of_the_gaps_between_turns(read):
    turns = changed(timestamp=lambda n: n, session_id=lambda n: f"s{n % 2}")
    assert unknown(read(turns, rate=1)) == ["implausible_pace"]


def test_a_time_to_live_needs_a_clock():
    with pytest.raises(DataError, match="--time-unit s"):
        kvreplay.curve(UNKNOWN["seconds"][0], ttl="5s")
    with pytest.raises(DataError, match="--rate"):
        kvreplay.curve(UNKNOWN["no times"][0], ttl="5s")


def test_no_plan_is_made_for_a_placeholder_of_a_time():
    at_once = changed(timestamp=lambda n: 0)
    with pytest.raises(DataError, match="every request has the same time"):
        kvreplay.plan(at_once, **CLUSTER, workers=1)
    assert kvreplay.plan(at_once, **CLUSTER, workers=1, time_unit="ms").summary.winner.gpus == 1


def test_a_few_requests_may_have_been_cancelled(read):
    calls = [
        {"timestamp": EPOCH_MS + n, "prompt": f"why {n}", "output_length": 9} for n in range(40)
    ]
    del calls[7]["output_length"]
    trace = read(calls)
    assert (unknown(trace), trace.output_tokens.sum()) == ([], 39 * 9)
    assert trace.has_notice("few_outputs_unknown")


def test_one_file_without_outputs_among_others_leaves_them_unknown(save):
    silent = [
        each | {"output_length": 0, "timestamp": 20_000 + each["timestamp"]} for each in KNOWN
    ]
    trace = kvreplay.read_trace([save(KNOWN), save(silent)], shared_ids=True)
    assert unknown(trace) == ["outputs_unknown"]


def test_a_unit_that_an_older_release_guessed_is_still_a_guess(cli, save, tmp_path):
    cli("convert", save(KNOWN), "--out", path := tmp_path / "old.parquet")
    warning = "the timestamps are taken as milliseconds; --time-unit sets the unit"
    facts = json.dumps({"version": 2, "block_size": 512, "warnings": [warning]})
    pq.write_table(pq.read_table(path).replace_schema_metadata({"kvreplay": facts}), path)
    assert unknown(kvreplay.read_trace(path)) == ["converted_unit_unknown"]
    assert kvreplay.read_trace(path, time_unit="ns").warnings == ()


@pytest.mark.parametrize("step", [7.25, 1.125, 0.0412345678])
def test_seconds_since_midnight_are_not_taken_for_days(read, step):
    lines = (f"{40_000 + step * n},9,1" for n in range(40))
    trace = read("\n".join(["timestamp,input_tokens,output_tokens", *lines]))
    assert unknown(trace) == ["time_unit_unknown"]


@pytest.mark.parametrize("case", UNKNOWN)
@pytest.mark.parametrize("name", ["out.parquet", "out.jsonl"])
def test_converting_makes_nothing_known(cli, save, tmp_path, case, name):
    rows, advice, _ = UNKNOWN[case]
    outcome = cli("convert", save(rows), "--out", tmp_path / name)
    words = outcome.err if outcome.status else str(kvreplay.read_trace(tmp_path / name).unknowns[0])
    assert advice in words
    assert (tmp_path / name).exists() == (outcome.status == 0)


def test_what_the_user_said_stays_known(cli, save, tmp_path):
    fast = save(changed(timestamp=lambda n: n, output_length=None))
    for name, later in (("out.parquet", []), ("out.jsonl", ["--only-prefill"])):
        answers = ("--time-unit", "ms", "--only-prefill")
        assert cli("convert", fast, *answers, "--out", tmp_path / name).status == 0
        summary = json.loads(cli("run", tmp_path / name, "--gpus", 1, "--json", *later).out)
        assert (summary["trace"]["duration_s"], len(summary["serving"])) == (0.011, 1)


@pytest.mark.parametrize(
    ("column", "times", "seconds"),
    [
        ("TIMESTAMP,ContextTokens,GeneratedTokens", ("45246.7500001", "45247.5000001"), 64_800),
        ("timestamp,input_length,output_length", ("45246.7618518519", "45249.7625"), 259_256),
        ("timestamp,input_length,output_length", ("20250228235950", "20250301000020"), 30),
        ("timestamp,input_length,output_length", ("202503011059", "202503011101"), 120),
        ("timestamp,input_length,output_length", ("20250301105959900", "20250301110000150"), 0.25),
        ("timestamp,input_length,output_length", ("20250301_105959", "20250301_110001"), 2),
        # Seconds since midnight have the size of a spreadsheet's dates.
        ("arrived_at,num_prefill_tokens,num_decode_tokens", ("45246.761852", "45276.261852"), 29.5),
    ],
)
def test_dates_that_look_like_numbers(read, column, times, seconds):
    trace = read("\n".join([column, *(f"{time},9,1" for time in times)]))
    assert (arrivals_s(trace), unknown(trace)) == ([0, pytest.approx(seconds, abs=1e-4)], [])
