"""Forks, parallel calls and joins, as they are read and as they are kept."""

import json

import numpy as np
import pytest

import kvreplay
from kvreplay import DataError, read_trace
from kvreplay.trace.tools.grow import grow
from kvreplay.trace.tools.starts import resample
from kvreplay.trace.tools.turns import all_waits, task_numbers
from traces.helpers import arrivals_s, check_invariants, contents


def waits(trace):
    """By request: the seconds after each other's end or, in a tuple, after its sending."""
    found = all_waits(trace, keeps_gaps=False).by_request()
    return {
        request: {other: (ns / 1e9,) if is_sent else ns / 1e9 for other, ns, is_sent in own}
        for request, own in found.items()
    }


def call(at_s, took_s=None, **more):
    row = {"timestamp_s": at_s, "input_length": 40, "output_length": 4, "session_id": "s"}
    return row | {"e2e_s": took_s} | more


def named(name, *others, **more):
    lengths = {"input_length": 40, "output_length": 4}
    return {"request_id": name, "wait_for": list(others), **lengths, **more}


def test_parallel_calls_fork_from_what_had_ended_and_the_next_joins_them():
    rows = [call(0, 2), call(2.5, 3), call(3, 2), call(6, 1), call(8, 1)]
    trace = read_trace(rows, prompts="whole")
    assert waits(trace) == {1: {0: 0.5}, 2: {0: 1}, 3: {1: 0.5, 2: 0.5}, 4: {3: 1}}


def test_a_parent_joins_a_subagent_only_when_all_of_that_has_ended():
    helper = {"session_id": "helper", "parent_session_id": "s"}
    rows = [call(0, 1), call(2, 1, **helper), call(4, 1), call(6, 2, **helper), call(9, 1)]
    trace = read_trace(rows, prompts="whole")
    assert trace.conversation.tolist() == [0] * 5
    assert waits(trace) == {1: {0: 1}, 2: {0: 3}, 3: {1: 3}, 4: {2: 1, 3: 1}}


def test_a_subagent_ends_with_its_own_subagents():
    inner = {"session_id": "inner", "parent_session_id": "outer"}
    outer = {"session_id": "outer", "parent_session_id": "s"}
    rows = [call(0, 1), call(1, 1, **outer), call(2, 5, **inner), call(3, 1), call(8, 1)]
    found = waits(read_trace(rows, prompts="whole"))
    assert (found[3], found[4]) == ({0: 2}, {2: 1, 3: 1})


def test_sessions_that_name_each_other_as_parents_do_not_hang():
    rows = [call(0, 1, parent_session_id="t"), call(2, 1, session_id="t", parent_session_id="s")]
    assert waits(read_trace(rows, prompts="whole")) == {1: {0: 1}}


def test_stated_waits_may_name_later_rows_and_give_the_times():
    rows = [named("join", "a", "b", delay=500), named("a", "root", delay=1000)]
    rows += [named("b", "root", delay=3000), named("root", timestamp=0)]
    trace = read_trace(rows)
    assert arrivals_s(trace) == [0, 1, 3, 3.5]
    assert waits(trace) == {1: {0: 1}, 2: {0: 3}, 3: {1: 0.5, 2: 0.5}}


def test_a_csv_lists_its_waits_as_it_does_its_ids(tmp_path):
    (path := tmp_path / "t.csv").write_text(
        "request_id,timestamp,input_length,output_length,wait_for,delay\n"
        'a,0,9,1,,\nb,10,9,1,,\nc,,9,1,"[a, b]",250\nd,,9,1,c,5\n'
    )
    assert waits(read_trace(path))[2] == {0: 0.25, 1: 0.25}


def dependency(name, trigger, delay_ms):
    return {"request_id": name, "trigger": trigger, "delay_ms": delay_ms}


def agentic(name, not_before_ms, *dependencies, session="main"):
    row = {"request_id": name, "play_id": "p", "session_id": session, "hash_ids": [1]}
    row |= {"input_length": 64, "output_length": 4, "not_before_ms": not_before_ms}
    return row | {"dependencies": list(dependencies)}


HEADER = {"schema": "dynamo.agentic_mooncake", "version": 2, "block_size": 64, "hash_id_scope": "x"}
PLAY = [
    HEADER,
    agentic("a", 0),
    agentic("sub", 0, dependency("a", "dispatch", 250), session="child"),
    agentic("b", 9000, dependency("a", "completion", 100), dependency("sub", "completion", 700)),
]


def test_dynamos_dependencies_keep_their_own_delays_triggers_and_earliest_times(read):
    trace = read(PLAY)
    assert (arrivals_s(trace), trace.previous_turn.tolist()) == ([0, 0.25, 9], [-1, -1, 0])
    assert trace.think_ns[2] == 10**8
    assert trace.also_waits.by_request() == {
        1: [(0, 25 * 10**7, True)],
        2: [(1, 7 * 10**8, False), (0, 9 * 10**9, True)],
    }


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ([named("a", timestamp=0), named("b", "zz")], "row 2: it waits for 'zz', and no request"),
        ([named("a", "a", timestamp=0)], "row 1: it waits for itself$"),
        (
            [named("a", "c"), named("b", "a"), named("c", "b")],
            r"it waits for itself, through row \d, row \d",
        ),
        (
            [call(n, chat_id=n, parent_chat_id=(n + 1) % 2) for n in range(2)],
            r"it waits for itself, through row \d",
        ),
        ([named("a", timestamp=0), named("b", dependency("a", "soon", 1))], "or dispatch"),
        ([named("a", timestamp=0), named("b", dependency("a", "dispatch", -1))], "from 0 to"),
        ([named("a", timestamp=0), named(None, "a")], "row 2: .* no chat_id or request_id"),
    ],
)
def test_a_cycle_or_a_missing_parent_is_an_error_that_names_the_row(rows, words):
    with pytest.raises(DataError, match=words):
        read_trace(rows)


def test_a_name_is_looked_for_in_the_rows_own_session_first():
    rows = [named("plan", timestamp=1000 * n, session_id=n) for n in range(2)]
    acts = [named("act", "plan", session_id=n) for n in range(3)]
    assert waits(read_trace(rows + acts[:2], prompts="whole")) == {1: {0: 0}, 3: {2: 0}}
    with pytest.raises(DataError, match="row 5: it waits for 'plan', and 2 requests have that id"):
        read_trace(rows + acts, prompts="whole")


def test_a_stated_wait_is_followed_even_with_no_think_time():
    assert read_trace([named("a", timestamp=0), named("b", "a", timestamp=1000)]).has_think_times


def test_subagents_in_series_each_wait_for_the_last_alone():
    helpers = [call(2 * n, 1, session_id=n, parent_session_id="s") for n in range(1, 4)]
    assert waits(read_trace([call(0, 1), *helpers], prompts="whole"))[3] == {0: 1, 2: 1}


def test_a_wait_for_a_skipped_request_passes_to_what_that_waited_for():
    rows = [named("a", timestamp=0), named("b", "a", status=500), named("c", "b", delay=2000)]
    assert waits(read_trace(rows)) == {1: {0: 2}}


def test_a_request_with_no_time_and_nothing_left_to_wait_for_is_refused():
    with pytest.raises(DataError, match="row 3: it has no time, and all that it waits for was"):
        read_trace([named("a", timestamp=0), named("x", timestamp=9, status=500), named("b", "x")])


def test_dynamos_tool_events_show_which_replies_called_a_tool(shared):
    trace = read_trace(shared / "traces" / "dynamo")
    assert trace.waits_for_tool.sum() == 12


def test_a_request_that_is_logged_before_its_parent_comes_after_it():
    rows = [call(1, chat_id=2, parent_chat_id=1), call(3, chat_id=1, parent_chat_id=-1)]
    trace = read_trace(rows)
    assert (trace.source_row.tolist(), trace.previous_turn.tolist()) == ([1, 0], [-1, 0])
    assert "1 request moved after what they wait for" in trace.notes


def span(name, parent, start_s, end_s, operation="chat"):
    attributes = {"gen_ai.operation.name": operation, "gen_ai.agent.name": name[0]}
    if operation == "chat":
        attributes |= {"gen_ai.usage.input_tokens": 40 + start_s, "gen_ai.usage.output_tokens": 4}
    times = [(1_780_000_000 + each) * 10**9 for each in (start_s, end_s)]
    ids = {"traceId": "t", "span_id": name, "parentSpanId": parent}
    return ids | {"start_time": times[0], "end_time": times[1], "attributes": attributes}


def test_spans_inside_a_tools_are_a_subagents_and_a_parent_that_has_ended_is_followed(read):
    spans = [span("m1", "main", 0, 1), span("s1", "sub", 2, 3), span("m2", "main", 4, 5)]
    spans += [span("s2", "sub", 6, 7), span("m3", "main", 8, 9), span("aside", "m1", 10, 11)]
    spans += [span("sub", "tool", 2, 7, "invoke_agent"), span("tool", "main", 2, 7, "execute_tool")]
    trace = read([*spans, span("main", None, 0, 9, "invoke_agent")], keep="gen_ai.agent.name")
    assert waits(trace) == {1: {0: 1}, 2: {0: 3}, 3: {1: 3}, 4: {2: 1, 3: 1}, 5: {0: 9}}
    assert trace.tags["gen_ai.agent.name"].listed() == list("msmsma")


def weka_turn(t, stop="tool_use", given="tool_result", **more):
    lengths = {"in": 64, "out": 5, "hash_ids": [1], "api_time": 1.5}
    return {"t": t, "stop": stop, "input_types": [given], **lengths, **more}


def weka_with(subagent_t):
    requests = [weka_turn(0, given="text"), weka_turn(7, "end_turn")]
    subagent = {"t": subagent_t, "type": "subagent", "agent_id": "x", "duration_ms": 10_000}
    later = [weka_turn(20, "end_turn"), weka_turn(90, given="text"), weka_turn(95, "end_turn")]
    entries = [weka_turn(0, given="text"), subagent | {"requests": requests}, *later]
    return [{"id": "c", "block_size": 64, "requests": entries}]


@pytest.mark.parametrize("subagent_t", [2, 12])
def test_a_weka_subagent_may_be_timed_by_its_start_or_by_its_result(read, subagent_t):
    trace = read(weka_with(subagent_t), keep=["stop", "agent_id"])
    assert arrivals_s(trace) == [0, 2, 9, 20, 90, 95]
    assert waits(trace)[3] == {0: 9.5, 2: 9.5}
    assert ("a sub-agent's t is its end" in trace.notes) == (subagent_t == 12)
    assert task_numbers(trace).tolist() == [0, 0, 0, 0, 1, 1]
    assert trace.waits_for_tool.tolist() == [1, 1, 0, 0, 1, 0]
    assert trace.tags["agent_id"].listed() == [None, "x", "x", None, None, None]
    assert trace.tags["stop"].listed()[1:3] == ["tool_use", "end_turn"]


def test_a_formats_own_field_may_be_in_only_one_of_the_files(save):
    plain = [{"id": "d", "block_size": 64, "requests": [weka_turn(0)]}]
    paths = [save(plain), save(weka_with(2))]
    assert read_trace(paths, keep="agent_id").tags["agent_id"].values == (None, "x")
    with pytest.raises(DataError, match=r"--class-by stopp: no such column .* mean 'stop'"):
        read_trace(paths, keep="stopp")


@pytest.mark.parametrize(
    ("reasons", "tasks"),
    [(["tool_calls", "stop", "tool_calls", "stop"], [0, 0, 1, 1]), (["stop"] * 4, [0] * 4)],
)
def test_a_task_ends_where_no_tool_is_called_if_the_trace_shows_any(reasons, tasks):
    rows = [call(10 * n, finish_reason=reason) for n, reason in enumerate(reasons)]
    assert task_numbers(read_trace(rows, prompts="whole")).tolist() == tasks


def test_a_chat_that_ends_with_a_tools_result_is_no_persons():
    roles = ["user", "assistant", "tool", "assistant", "user"]
    messages = [{"role": role, "content": "text " * 9} for role in roles]
    common = {"session_id": 1, "usage": {"completion_tokens": 3}}
    trace = read_trace([common | {"timestamp_s": n, "messages": messages[:n]} for n in (1, 3, 5)])
    assert (task_numbers(trace).tolist(), trace.waits_for_tool.tolist()) == ([0, 0, 1], [1, 0, 0])


@pytest.fixture
def branching(cli, tmp_path):
    options = "--subagents 0.3 --parallel-calls 0.2 --conversations 12"
    assert cli("synth", *options.split(), "--out", tmp_path / "agents.jsonl").status == 0
    return tmp_path / "agents.jsonl"


def test_synthetic_agents_fork_and_join_at_the_times_that_their_waits_give(branching):
    rows = [json.loads(line) for line in branching.read_text().splitlines()]
    trace = read_trace(branching)
    assert {len(row["wait_for"]) for row in rows} == {0, 1, 2, 3, 4}
    for request, own in waits(trace).items():
        ends = (rows[n]["timestamp"] + 0.5 + 0.02 * rows[n]["output_length"] + own[n] for n in own)
        assert rows[request]["timestamp"] == pytest.approx(max(ends), abs=0.003)


@pytest.mark.parametrize("name", ["out.parquet", "out.jsonl"])
def test_waits_and_tasks_survive_convert(cli, save, branching, tmp_path, name):
    for source in (branching, save(PLAY), save(weka_with(12))):
        assert cli("convert", source, "--out", tmp_path / name, "--force").status == 0
        assert contents(read_trace(tmp_path / name)) == contents(read_trace(source))


@pytest.mark.parametrize("change", [lambda t: grow(t, 3, seed=1), lambda t: resample(t, 1)])
def test_waits_survive_growth_and_resampling(branching, change):
    def by_source(trace):
        source = trace.source_row
        return [
            (source[n], {source[m]: s for m, s in own.items()}) for n, own in waits(trace).items()
        ]

    original = read_trace(branching)
    changed, expected = change(original), dict(by_source(original))
    check_invariants(changed)
    assert len(by_source(changed)) == len(expected) * len(changed) // len(original)
    assert all(expected[row] == own for row, own in by_source(changed))
    request, other, *_ = changed.also_waits
    assert (changed.conversation[request] == changed.conversation[other]).all()


def test_wekas_subagents_start_with_their_call_and_are_joined(shared):
    joined = 0
    for path in sorted((shared / "traces" / "weka").glob("*.json")):
        trace = kvreplay.read_trace(path)
        joined += len(trace.also_waits.request) if trace.also_waits else 0
        # With each request taking its logged time, it is sent when the log says.
        sent_s, took_s = np.zeros(len(trace)), np.maximum(trace.observed_e2e_ns, 0) / 1e9
        for request, own in all_waits(trace, keeps_gaps=True).by_request().items():
            times = (sent_s[n] + took_s[n] * (not is_sent) + ns / 1e9 for n, ns, is_sent in own)
            sent_s[request] = max(times)
        assert np.abs(sent_s - trace.arrival_ns / 1e9).max() < 1, path.name
    assert joined == 15  # of 17: the parent of the other two does not go on
