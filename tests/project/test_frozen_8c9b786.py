"""What release 8c9b786 stored must always open. Never write the files in frozen-8c9b786/ again.

That release's commands wrote them all, from synthetic requests, but for sweep.toml. Each saved
folder names its command, and was made from chat.parquet, as was the profile.
"""

import json
import shlex
import shutil
from pathlib import Path

import polars as pl
import pyarrow.parquet as pq
import pytest

import kvreplay
from reports.folders import Page, summary_in

FROZEN = Path(__file__).parents[1] / "frozen-8c9b786"
LLAMA = {"model": "llama-3.1-8b", "gpu": "h100"}

NO_CLOCK = "does not say when its conversations start"
DELAYS = "a turn with a delay and no time arrives that long after the previous turn arrives"
BLOCK_SIZES = "block sizes 256, 512 all fit; using 512"
UNUSED_OPTION = "--block-size is not used"


def stored_metadata(name):
    return json.loads(pq.read_schema(FROZEN / name).metadata[b"kvreplay"])


def replayed(name, **options):
    return kvreplay.run(FROZEN / name, layout="none", **LLAMA | options)


def columns(result, *names):
    return [result.requests[name].to_list() for name in names]


@pytest.fixture
def copy(tmp_path, monkeypatch):
    """The current folder, as the saved commands have relative paths."""
    folder = shutil.copytree(FROZEN, tmp_path / "frozen")
    monkeypatch.chdir(folder)
    return folder


@pytest.mark.parametrize(
    ("name", "version", "requests", "block_size", "hit_tokens"),
    [
        ("plain.parquet", 1, 4, 512, 3 * 512),  # it has no column that needs version 2
        ("rate2.parquet", 2, 4, 512, 3 * 512),
        ("no-clock.parquet", 2, 4, 512, 3 * 512),
        ("delays.parquet", 2, 3, 512, 2 * 512),
        ("replies.parquet", 2, 4, 16, 5 * 16),
        ("chat.parquet", 2, 32, 512, 217 * 512),
    ],
)
def test_a_trace_keeps_its_requests_and_hits(name, version, requests, block_size, hit_tokens):
    assert stored_metadata(name)["version"] == version
    trace = kvreplay.read_trace(FROZEN / name)
    assert (trace.format, len(trace), trace.block_size) == ("kvreplay", requests, block_size)
    assert replayed(name).summary.ceiling.hit_tokens == hit_tokens


def test_a_trace_keeps_its_replies_tags_and_observations():
    expected = {
        "arrival_s": [0, 0.25, 2, 3.5],
        "conversation": [0, 1, 0, 2],
        "input_tokens": [32, 40, 80, 20],
        "output_tokens": [33, 5, 8, 2],
        "cached_tokens": [0, 16, 64, 0],  # the third hits the first's prompt and 32 of its reply
        "tenant": ["paid", "free", "paid", None],
        "observed_ttft_ms": [40, 55.5, 30, None],
        "observed_e2e_ms": [500, 120, 150, None],
        "observed_cached_tokens": [0, 16, 64, None],
        "observed_replica": ["east", "west", "east", None],
    }
    requests = replayed("replies.parquet").requests
    assert requests.select(*expected).to_dict(as_series=False) == expected


def test_a_trace_keeps_the_think_time_between_its_turns():
    options = {"gpus": 1, "layout": "colocated", "follow_turns": True}
    table = kvreplay.run(FROZEN / "delays.parquet", **LLAMA, **options).latencies["colocated"]
    assert table["sent_s"].to_list() == pytest.approx([0, table["e2e_ms"][0] / 1000 + 1.5, 4])


@pytest.mark.parametrize("seed", [0, 1])
def test_starts_that_were_drawn_in_converting_are_not_drawn_again(seed):
    result = replayed("rate2.parquet", seed=seed)
    arrival_s, conversation = columns(result, "arrival_s", "conversation")
    assert arrival_s == pytest.approx([0, 0.157209, 0.178128, 15])
    assert (conversation, result.summary.warnings) == ([0, 1, 2, 0], [])


@pytest.mark.parametrize(
    ("name", "flags", "shown"),
    [
        ("no-clock.parquet", "", [NO_CLOCK]),
        ("no-clock.parquet", "--follow-turns --block-size 512", [NO_CLOCK]),
        ("no-clock.parquet", "--rate 3", []),
        ("no-clock.parquet", "--sessions 2 --duration 10s", []),
        ("delays.parquet", "", [BLOCK_SIZES]),
        ("delays.parquet", "--rate 3", [BLOCK_SIZES]),
        ("delays.parquet", "--follow-turns", [BLOCK_SIZES]),
        ("delays.parquet", "--block-size 512", []),
        ("delays.parquet", "--follow-turns --block-size 512", []),
    ],
)
def test_a_stored_warning_is_shown_until_its_option_is_given(cli, name, flags, shown):
    deployment = ["--model", "llama-3.1-8b", "--gpus", 1, "--layout", "colocated"]
    outcome = cli("run", FROZEN / name, *deployment, *flags.split())
    assert outcome.status == 0
    assert [w for w in (NO_CLOCK, DELAYS, BLOCK_SIZES) if w in outcome.err] == shown


def test_the_library_gives_the_stored_warnings_whole():
    name = "delays.parquet"
    trace, (block_sizes, delays) = (
        kvreplay.read_trace(FROZEN / name),
        stored_metadata(name)["warnings"],
    )
    assert trace.warnings == (block_sizes,)
    # Its turns now wait for their replies, which is what that warning advised.
    assert (DELAYS in delays, "turns timed by their delays" in trace.notes) == (True, True)


def test_a_stored_warning_about_an_option_of_convert_is_not_shown():
    assert UNUSED_OPTION in " ".join(stored_metadata("at-once.parquet")["warnings"])
    assert UNUSED_OPTION not in " ".join(replayed("at-once.parquet").summary.warnings)


def test_a_recording_keeps_its_lengths_prefixes_and_observations():
    result = replayed("recording.jsonl")
    assert columns(result, "input_tokens", "output_tokens") == [[40, 70, 36], [5, 7, 3]]
    assert columns(result, "cached_tokens", "observed_cached_tokens") == [[0, 32, 16]] * 2
    assert columns(result, "arrival_s", "observed_ttft_ms", "observed_e2e_ms") == [
        pytest.approx([0.0, 0.602, 1.196]),
        pytest.approx([36.488, 32.25, 32.124]),
        pytest.approx([76.463, 72.14, 76.118]),
    ]
    assert columns(result, "observed_replica") == [["east"] * 3]


def test_a_version_2_model_file_keeps_its_stack(cli):
    [model] = json.loads(cli("models", FROZEN / "model.json", "--json").out)
    assert model["kv_bytes_per_token"] == 2 * 2 * 16 * 2 * 2  # layers, heads, width, K and V, bytes
    assert model["state_bytes_per_sequence"] == 7584
    assert (model["parameters"], model["active_parameters"]) == (276_224, 165_632)
    options = {"model": FROZEN / "model.json", "gpus": 1, "layout": "colocated"}
    assert kvreplay.run(FROZEN / "plain.parquet", **options).summary.serving[0].completed == 4


def test_a_printed_model_with_flat_fields_beside_its_stack_is_the_catalogues(cli):
    printed, known = json.loads(
        cli("models", FROZEN / "printed-model.json", "deepseek-v4-flash", "--json").out
    )
    assert printed == known


def test_a_version_2_profile_gives_the_same_times_and_states_its_error():
    alone = [{"timestamp": 0, "input_length": 2000, "output_length": 11}]
    summary = kvreplay.run(alone, **LLAMA, gpus=1, cost=FROZEN / "profile.json").summary
    [serving] = summary.serving
    assert (serving.ttft_ms.mean, serving.tpot_ms.mean) == pytest.approx((71.41996, 7.854082))
    assert "10% in TPOT and 66% in TTFT" in summary.verdict.accuracy


HEADLINES = {
    "run": "100.0% of requests meet the SLO, against 93.8% with 1p1d",
    "curve": "5.436 GB of cache gets 90% of the possible hits",
    "plan": "2 × h100 is enough",
    "sweep": "From 37.5% to 43.8% of requests meet the SLO",
    "compare": "off in the time of an unloaded prefill, decode speed and queueing",
    "frontier": "116 output tokens a second for each GPU, at 119 for each user",
}
# Each is some of the cells of one row of a table.
ROWS = {
    "run": [
        ["1p1d", "93.8%", "160 ms", "322 ms", "7.33 ms", "66.4%"],
        ["1p1d", "paid", "16", "250 ms / 50 ms", "87.5%"],
        ["colocated", "5.00", "0.0419"],
    ],
    "curve": [["2.751 GB", "20,992", "41", "33.6%"], ["1 s", "25.7%", "23.9%"]],
    "plan": [["100.0%", "43.8%"], ["99.3 ms / 188 ms", "204 ms / 354 ms"]],
    "sweep": [["1", "37.5%", "88.8", "260 ms"], ["2", "43.8%", "44.8", "274 ms"]],
    "compare": [["prefill", "86.3 ms", "63 ms"], ["observed", "109 ms", "118 ms", "159 ms"]],
    "frontier": [["4", "116", "119", "0.0236"], ["2 × h100, 1p1d, TP 1", "37.3", "0.0735"]],
}


def has_row(page, cells):
    in_cells = {*page.texts("td"), *page.texts("th")}.issuperset(cells)
    return in_cells and any(all(cell in row for cell in cells) for row in page.texts("tr"))


@pytest.mark.parametrize("kind", HEADLINES)
def test_a_saved_folder_is_drawn_with_its_figures_and_commands(cli, copy, kind):
    (copy / "chat.parquet").unlink()
    assert cli("report", kind).status == 0
    page, summary = Page(copy / kind), summary_in(FROZEN / kind)
    assert HEADLINES[kind] in page.texts("header")[0]
    assert [cells for cells in ROWS[kind] if not has_row(page, cells)] == []
    assert [each for each in summary["warnings"] if each not in page.text] == []
    commands = page.texts("code")
    assert commands[0].startswith(f"kvreplay {kind} ")
    if kind == "plan":
        server, router = (each["line"] for each in summary["launch"]["commands"])
        assert {server, router} <= set(commands)


def test_a_saved_plans_command_and_options_still_give_its_winner(cli, copy):
    winner = summary_in(copy / "plan")["winner"]
    [by_command] = json.loads(cli(*shlex.split(winner["command"])[1:], "--json").out)["serving"]
    [by_options] = kvreplay.run("chat.parquet", **winner["options"]).to_dict()["serving"]
    for figure in ("gpus", "completed", "hit_tokens", "slo_attainment", "price_per_hour"):
        assert by_command[figure] == by_options[figure] == winner["serving"][figure]


def test_a_saved_sweep_can_be_run_again_in_its_folder(cli, copy):
    text = (copy / "sweep.toml").read_text()  # its trace has think times, which were not followed
    (copy / "sweep.toml").write_text(text.replace("[options]", "[options]\nfollow_turns = false"))
    assert cli("sweep", "sweep.toml", "--workers", 1, "--out", "sweep").status == 0
    table = pl.read_parquet(copy / "sweep" / "table.parquet")
    assert table.select("gpus", "slo_attainment").rows() == [(1, 10 / 32), (2, 14 / 32)]
