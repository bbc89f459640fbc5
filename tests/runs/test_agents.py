"""Users who wait for their replies, and the tasks that they time."""

import re

import numpy as np
import polars as pl
import pytest

import kvreplay
from kvreplay.evaluate.spreads import cut_off_spread
from kvreplay.trace.tools.options import SynthOptions
from kvreplay.trace.tools.synth import synthetic_lines


class Tenth(kvreplay.CostModel):
    def seconds(self, step):
        return 0.1


class Hundredth(kvreplay.CostModel):
    def seconds(self, step):
        return 0.01


ONE = {"model": "llama-3.1-8b", "gpu": "h100", "gpus": 1, "layout": "colocated"}


def request(name, tokens, *others, **more):
    return {
        "request_id": name,
        "wait_for": [*others],
        "input_length": 40,
        "output_length": tokens,
    } | more


FORK = [
    request("plan", 10, timestamp=0, stop_reason="tool_use"),
    request("slow", 1000, "plan", delay=1000),
    request("quick", 20, "plan", delay=2000),
    request("join", 10, "slow", "quick", delay=500, stop_reason="end_turn"),
    request("again", 5, "join", delay=60_000),
]


def sent_s(result):
    return result.latencies["colocated"]["sent_s"].round(9).to_list()


def test_a_join_waits_for_its_slowest_branch_and_a_person_ends_the_task():
    result = kvreplay.run(FORK, cost=Tenth, **ONE)
    assert sent_s(result) == [0, 2, 3, 102.5, 163.5]
    columns = "task", "conversation", "requests", "start_s", "end_s", "llm_s", "think_s", "queue_s"
    assert result.tasks["colocated"].select(columns).rows() == [
        (0, 0, 4, 0, 103.5, 102, 1.5, 0),
        (1, 0, 1, 163.5, 164, 0.5, 0, 0),
    ]
    [serving] = result.summary.serving
    assert (serving.task_s.mean, serving.tasks.think) == (52, pytest.approx(1.5 / 104))
    assert result.requests["task"].to_list() == [0, 0, 0, 0, 1]
    assert sent_s(kvreplay.run(FORK, cost=Tenth, follow_turns=False, **ONE))[3] == 2.5


def test_a_task_is_in_a_queue_only_while_none_of_its_requests_is_served():
    other = request("other", 100, timestamp=500)  # it takes the one place from 1 s to 11 s
    result = kvreplay.run([*FORK[:4], other], cost=Tenth, max_seqs=1, **ONE)
    first = result.tasks["colocated"].row(0, named=True)
    assert (first["end_s"], first["llm_s"], first["queue_s"]) == (114.5, 113, 9)


def test_a_rejected_or_shed_request_does_not_hang_what_waits_for_it():
    class ShedsOne(kvreplay.Router):
        def route(self, request, replicas):
            return kvreplay.REJECT if request.output_tokens == 20 else 0

    rows = [FORK[0], FORK[1] | {"input_length": 10**6}, *FORK[2:]]
    result = kvreplay.run(rows, cost=Tenth, router=ShedsOne, **ONE)
    [serving] = result.summary.serving
    assert (sent_s(result), serving.rejected, serving.shed) == ([0, 2, 3, 3.5, 64.5], 1, 1)
    assert result.tasks["colocated"]["unserved"].to_list() == [2, 0]
    assert serving.task_s.mean == 0.5  # the task that lost requests would look fast


def test_plugins_see_the_task_the_parent_and_a_call_of_a_tool():
    class Looks(kvreplay.Router):
        def __init__(self):
            self.seen = []

        def route(self, request, replicas):
            self.seen.append((request.task, request.parent, request.waits_for_tool))
            return 0

    seen = kvreplay.run(FORK, router=Looks, **ONE).plugins["colocated"]["router"].seen
    assert seen == [(0, None, True), (0, 0, False), (0, 0, False), (0, 2, False), (1, 3, False)]


def test_a_sweep_and_a_page_have_the_tasks(tmp_path):
    trace = kvreplay.read_trace(FORK)
    result = kvreplay.run(trace, **ONE)
    table = kvreplay.sweep({"traces": [trace], "options": ONE}, workers=1).table
    assert table["task_p90_s"].to_list() == [result.summary.serving[0].task_s.p90]
    kvreplay.save(result, tmp_path)
    assert "How long does a task take?" in (tmp_path / "report.html").read_text()
    assert (
        pl.read_parquet(tmp_path / "tasks.parquet").drop("layout").equals(result.tasks["colocated"])
    )


@pytest.fixture(scope="module")
def agents(tmp_path_factory):
    path = tmp_path_factory.mktemp("agents") / "agents.jsonl"
    options = SynthOptions(conversations=60, subagents=0.2, parallel_calls=0.1)
    path.write_bytes(b"".join(synthetic_lines(options)))
    return kvreplay.read_trace(path)


def under_way(result):
    """The times at which the number of conversations changes, and that number."""
    rows = result.latencies["colocated"].join(result.requests, on="request")
    end_s = pl.col("sent_s") + pl.col("e2e_ms").fill_null(0) / 1000
    spans = rows.group_by("conversation").agg(first=pl.col("sent_s").min(), last=end_s.max())
    times = np.concatenate([spans["last"] - 1e-9, spans["first"]])
    order = np.argsort(times, kind="stable")
    return times[order], np.cumsum(np.repeat([-1, 1], spans.height)[order])


@pytest.mark.parametrize("step_s", [0.002, 0.05, 1.0])
def test_sessions_are_so_many_users_for_so_long_however_fast_the_cluster(agents, step_s):
    class Steady(kvreplay.CostModel):
        def seconds(self, step):
            return step_s

    result = kvreplay.run(agents, sessions=20, duration="4min", cost=Steady, **ONE)
    times, count = under_way(result)
    measured = result.latencies["colocated"].filter("measured")["sent_s"]
    assert count.max() == 20
    assert measured.max() - measured.min() == pytest.approx(240, abs=2 + 30 * step_s)
    if step_s < 1:  # to the end, only those who are between two conversations are missing
        late = (measured.max() - 60 < times) & (times < measured.max() - 30)
        assert count[late].mean() > 13


def test_under_sessions_each_request_is_sent_when_its_waits_end(agents):
    result = kvreplay.run(agents, sessions=30, duration="3min", **ONE)
    run, trace = result.outcomes["colocated"], result.trace
    waits, joins = trace.also_waits.by_request(), 0
    for row in np.flatnonzero(run.measured & (trace.think_ns >= 0)).tolist():
        own = [(trace.previous_turn[row], trace.think_ns[row], False), *waits.get(row, ())]
        ends = [(run.arrival if is_sent else run.finish)[n] + 1000 * ns for n, ns, is_sent in own]
        assert run.arrival[row] == max(ends)
        joins += len(own) > 1
    assert joins > 50


def test_tasks_that_the_end_of_a_run_cuts_off_do_not_make_the_rest_look_short(agents):
    options = ONE | {"sessions": 300, "gpus": 32, "tp": 1, "autoscale": "min=32"}  # no load search
    short, long = (kvreplay.run(agents, duration=time, **options) for time in ("1min", "10min"))
    ended = short.tasks["colocated"].filter("measured", "ended")
    mean, p50 = (getattr(long.summary.serving[0].task_s, name) for name in ("mean", "p50"))
    assert (ended["end_s"] - ended["start_s"]).mean() < 0.85 * mean
    assert short.summary.serving[0].task_s.mean == pytest.approx(mean, rel=0.1)
    assert short.summary.serving[0].task_s.p50 == pytest.approx(p50, rel=0.15)
    assert short.summary.serving[0].task_s.p90 is None  # it is longer than the run


def test_percentiles_of_values_that_are_cut_off():
    # A quarter ends at 1. Of the two that are followed past 2, one ends at 3: 62.5% by then.
    found = cut_off_spread(np.array([1.0, 2, 3, 4]), np.array([True, False, True, False]))
    assert (found.p50, found.p90, found.mean) == (3, None, None)
    found = cut_off_spread(np.array([1.0, 2, 3, 4]), np.array([True, False, True, True]))
    assert found.mean == 0.25 * 1 + 0.375 * 3 + 0.375 * 4


def pauses(gap_s, conversations=20, blocks=4):
    return [
        {"timestamp_s": 7 * n + gap_s * turn, "session_id": n, "output_length": 2}
        | {
            "input_length": 512 * (blocks + turn),
            "hash_ids": range(100 * n, 100 * n + blocks + turn),
        }
        for n in range(conversations)
        for turn in range(3)
    ]


@pytest.mark.parametrize("load", [{"sessions": 30}, {"max_think": "1min"}])
@pytest.mark.parametrize(("ttl", "hits"), [("6min", False), ("11min", True)])
def test_a_pause_that_is_cut_short_still_outlasts_a_time_to_live(load, ttl, hits):
    summary = kvreplay.run(pauses(600), ttl=ttl, **load, **ONE).summary
    [serving] = summary.serving
    assert (summary.caches[0].hit_tokens > 0, serving.hit_tokens > 0) == (hits, hits)
    assert (serving.lost_tokens.capacity > 0, serving.lost_tokens.timing) == (not hits, 0)


@pytest.mark.parametrize("load", [{"sessions": 5, "max_think": "1min"}, {"max_think": "1min"}])
def test_so_do_several_that_pass_between_two_uses_of_a_prefix(load):
    rows = [
        row | {"input_length": 2048, "hash_ids": [n % 2] * 4}
        for n, row in enumerate(pauses(240, 1))
    ]
    short, long = (
        kvreplay.run(rows, ttl=t, prompts="whole", **load, **ONE) for t in ("6min", "9min")
    )
    assert (short.summary.serving[0].hit_tokens, short.summary.caches[0].hit_tokens) == (0, 0)
    assert long.summary.serving[0].hit_tokens > 0


def test_a_pause_that_is_cut_short_still_outlasts_a_small_cache():
    rows, small = pauses(600), ONE | {"kv_pool": "30blocks"}
    whole, cut = (kvreplay.run(rows, max_think=cap, **small) for cap in ("none", "1s"))
    assert sent_s(cut)[20:22] == [1, 8]
    assert whole.summary.serving[0].hit_tokens == cut.summary.serving[0].hit_tokens == 0
    assert kvreplay.run(rows, max_think="1s", **ONE).summary.serving[0].hit_rate > 0.5


def test_under_sessions_the_curve_and_a_replay_agree_on_what_a_pause_evicts():
    rows, load = pauses(36_000), {"sessions": 10, "duration": "1h"}
    caches = kvreplay.run(
        rows, cache=["lru:200blocks", "infinite"], layout="none", **load
    ).summary.caches
    [point] = kvreplay.curve(rows, size="200blocks", **load).summary.points
    assert (caches[0].hit_tokens, point.hit_rate) == (0, 0)  # all ten users' prompts would fit
    assert caches[1].hit_rate > 0.5


def test_more_load_is_more_users_with_the_same_think_times(agents):
    options = {"duration": "5min", "window": "none", **ONE}
    most = kvreplay.run(agents, sessions=4, **options).summary.serving[0].max_load
    users = int(np.ceil(4 * most))
    attained = [
        kvreplay.run(agents, sessions=n, **options).summary.serving[0].judged_attainment
        for n in (users, 2 * users)
    ]
    assert most > 2
    assert attained[0] >= 0.95 > attained[1]


def test_users_who_mostly_queue_are_an_overload(agents):
    serving = kvreplay.run(agents, sessions=300, duration="5min", **ONE).summary.serving[0]
    assert (serving.overloaded, serving.max_load < 0.5) == (True, True)


def test_clients_who_fall_behind_a_logged_pace_do_not_hide_an_overload():
    """Three clients each took 1 s a turn. One at a time, the replica takes 0.5 s for each."""
    rows = [
        {"timestamp_s": turn + client / 3, "session_id": client, "e2e_s": 0.9}
        | {"input_length": 40, "output_length": 5}
        for turn in range(200)
        for client in range(3)
    ]
    options = {"cost": Tenth, "max_seqs": 1, "slo_tpot": "1s", "prompts": "whole", **ONE}
    [slow] = kvreplay.run(rows, **options).summary.serving
    [enough] = kvreplay.run(rows, **options | {"gpus": 2}).summary.serving
    assert (slow.slo_attainment, slow.overloaded, enough.overloaded) == (1, True, False)
    del options["layout"]
    plan = kvreplay.plan(rows, **options | {"gpus": 8, "tp": 1}, layout="colocated", workers=1)
    assert plan.summary.winner.gpus == 2


def test_nor_does_a_pause_that_is_cut_short_hide_it():
    rows = [
        {"timestamp_s": turn + client / 3 + 1000 * (turn > 0), "session_id": client, "e2e_s": 0.9}
        | {"input_length": 40, "output_length": 5}
        for turn in range(200)
        for client in range(3)
    ]
    options = {"cost": Tenth, "max_seqs": 1, "slo_tpot": "1s", "prompts": "whole", **ONE}
    assert kvreplay.run(rows, max_think="1s", **options).summary.serving[0].overloaded


@pytest.mark.parametrize("helpers", [0, 5])
def test_users_of_a_slow_log_do_not_run_out_on_a_fast_cluster(helpers):
    def row(at_s, **more):
        return {"timestamp_s": at_s, "e2e_s": 20, "input_length": 40, "output_length": 100} | more

    rows = [row(21 * turn, session_id=0) for turn in range(1 if helpers else 20)]
    rows += [
        row(21 * turn + n / 5, session_id=n, parent_session_id=0)
        for n in range(1, helpers + 1)
        for turn in range(1, 20)
    ]
    options = {"sessions": 3, "duration": "5min", "prompts": "whole", "cost": Hundredth, **ONE}
    result = kvreplay.run(rows, **options)
    sent = result.latencies["colocated"].filter("measured")["sent_s"].to_numpy()
    counts = np.histogram(sent, 3, (sent.min(), sent.min() + 270))[0]
    assert counts.min() > 0.85 * counts.max()
    assert result.summary.serving[0].completed > 5 * result.summary.trace.measured_requests


def test_a_layouts_hits_are_shares_of_what_it_was_sent(cli, tmp_path):
    rows = [row | {"e2e_s": 59, "hash_ids": list(row["hash_ids"])} for row in pauses(60)]
    pl.DataFrame(rows).write_ndjson(path := tmp_path / "slow.jsonl")
    flags = "--sessions 4 --duration 3min --layout colocated --router round-robin --details"
    shares = re.findall(r"([\d.]+)%", "".join(cli("run", path, *flags.split())[1:]))
    assert max(map(float, shares)) <= 100


def test_a_log_is_compared_at_its_own_times():
    rows = [
        {
            "timestamp_s": turn,
            "session_id": 0,
            "e2e_s": 0.5,
            "input_length": 40,
            "output_length": 30,
        }
        for turn in range(4)
    ]
    compared = kvreplay.compare(rows, cost=Tenth, prompts="whole", **ONE)
    assert "turns wait for their replies" not in compared.summary.trace.notes


def test_a_frontier_of_agents_varies_the_users(agents):
    summary = kvreplay.frontier(
        agents, model="llama-3.1-8b", gpu="h100", gpus=1, workers=1, duration="5min"
    ).summary
    assert (summary.load, summary.points[-1].load) == ("sessions", 1)
