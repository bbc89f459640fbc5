"""`kvreplay.Simulation`, `step_seconds`, and what plug-ins share."""

import json
from collections import Counter
from random import Random

import polars as pl
import pytest
from hypothesis import given, settings, strategies as st

import kvreplay
from kvreplay.serving import open as open_cluster
from serving.checked import check_ended, check_pools

LLAMA = {"model": "llama-3.1-8b", "gpu": "h100", "max_seqs": 8, "max_batch_tokens": 512}
ONE = LLAMA | {"gpus": 1}
SIZE = 64


class ByDepth(kvreplay.EvictionPolicy):
    def rank(self, prefix):
        return -prefix.depth_tokens // 200, prefix.tokens


class Halves(kvreplay.Scheduler):
    def token_budget(self, replica):
        return replica.max_batch_tokens // (1 + len(replica.running) % 2)

    def on_finish(self, request):
        return kvreplay.DROP if request.request % 3 else kvreplay.KEEP


class Restless(kvreplay.Router):
    tick_s = 0.1

    def on_event(self, event, cluster):
        for each in cluster.running(0)[:1]:
            cluster.migrate(each, 1)


def random_rows(rng):
    rows, prompts, fresh = [], [[]], iter(range(10**6))
    for time_ms in sorted(
        rng.randrange(rng.choice([3, 60])) * 50 for _ in range(rng.randint(2, 50))
    ):
        earlier = rng.choice(prompts)
        ids = earlier[: rng.randint(0, 30)] + [next(fresh) for _ in range(rng.randint(1, 12))]
        prompts.append(ids[:-1])
        tokens = SIZE * len(ids) - rng.choice([0, rng.randrange(SIZE)])
        lengths = {"input_length": tokens, "output_length": rng.choice([0, 1, 9, 80, 400])}
        own = {"session_id": rng.randrange(5), "tier": rng.choice("abc"), "hash_ids": ids}
        rows.append({"timestamp": time_ms, **lengths, **own})
    rows[0] |= {"tier": "a", "output_length": 5}
    return [row | {"timestamp": row["timestamp"] - rows[0]["timestamp"]} for row in rows]


def random_options(rng):
    layout = rng.choice(["colocated", "2p2d", "2p2d-conditional"])
    options = LLAMA | {"gpus": 4, "tp": 1, "layout": layout, "block_size": SIZE}
    routers = ["kv-aware", "cache-aware", "llm-d", "lmetric", "sticky", "random", Restless]
    options |= {"router": rng.choice(routers), "kv_pool": rng.choice(["4ktok", "40ktok"])}
    sometimes = [
        {"engine": "sglang"},
        {
            "model": rng.choice(["qwen3.5-35b-a3b", "gpt-oss-20b"]),
            "kv_pool": "40ktok",
            "gpu": "h200",
        },
        {"tier": "host:8ktok"},
        {"ttl": "1s"},
        {"cache": rng.choice(["s3fifo", ByDepth])},
        {"scheduler": Halves},
        {"router_delay": "120ms"},
        {"fail": ["0.4s:1:300ms", "0.9s:3"]},
        {"autoscale": "max=5,every=200ms,startup=100ms,cooldown=1s"},
        {"class_by": "tier", "class_": ["a:priority=-1,ttft=50ms"]},
    ]
    for changes in sometimes:
        options |= changes if rng.random() < 0.25 else {}
    return options


def feed(simulation, row):
    simulation.advance_to(row["timestamp"] / 1000)
    own = {"conversation": row["session_id"], "tags": {"tier": row["tier"]}}
    return simulation.submit(row["input_length"], row["output_length"], row["hash_ids"], **own)


def check_equal(seed):
    rng = Random(seed)
    rows, options = random_rows(rng), random_options(rng)
    simulation = kvreplay.Simulation(tokens=rng.random() < 0.3, **options)
    assert [feed(simulation, row) for row in rows] == [*range(len(rows))]
    reading = {"time_unit": "ms", "spread_ties": False, "copies": "keep", "prompts": "whole"}
    ours, whole = simulation.finish(), kvreplay.run(rows, **reading, **options)
    layout = options["layout"]
    assert ours.latencies[layout].to_dicts() == whole.latencies[layout].to_dicts()
    assert ours.requests["cached_tokens"].equals(whole.requests["cached_tokens"])
    ours, whole = (each.to_dict()["serving"][0] for each in (ours, whole))
    # A pool's load is spread over runs of skipped steps, which may be cut at other times.
    assert {name for name in ours if ours[name] != whole[name]} <= {"pools"}


@settings(max_examples=50)
@given(st.integers(0, 2**32))
def test_a_trace_fed_through_submit_gives_every_request_the_figures_of_run(seed):
    check_equal(seed)


def check_unruly(seed):
    rng = Random(seed)
    rows, options = random_rows(rng), random_options(rng) | {"tier": "host:8ktok"}
    simulation, ends = kvreplay.Simulation(**options), Counter()
    cluster, inner = simulation.cluster, simulation._open.cluster
    for row in rows:
        ends.update(e.kind for e in simulation.advance_to(row["timestamp"] / 1000))
        last = feed(simulation, row)
        for _ in range(3):
            request, (one, other) = rng.randint(max(0, last - 9), last), rng.sample(range(4), 2)
            if rng.random() < 0.1:
                simulation.abort(request)
            cluster.migrate(request, one)
            cluster.copy(request, one, other) if rng.random() < 0.5 else cluster.prefetch(last, one)
            check_pools(inner)
    ends.update(event.kind for event in simulation.advance_to(4000))
    figures = simulation.finish().summary.serving[0]
    check_ended(inner)
    counts = figures.completed, figures.rejected, figures.shed, figures.aborted
    assert counts == tuple(ends[kind] for kind in ("finished", "rejected", "shed", "aborted"))
    assert sum(counts) == len(rows)


@settings(max_examples=30)
@given(st.integers(0, 2**32))
def test_under_aborts_migrations_and_failures_all_is_accounted_for_and_nothing_stays_pinned(seed):
    check_unruly(seed)


class Flat(kvreplay.CostModel):
    def seconds(self, step):
        return 0.01


def heard(events):
    return [(each.kind, round(each.now_s * 1e3, 6), each.request.request) for each in events]


def test_each_token_is_an_event_and_an_abort_waits_for_its_step():
    simulation = kvreplay.Simulation(tokens=True, cost=Flat, **ONE)
    request = simulation.submit(100, 50)
    first = [("first_token", 10, 0), ("token", 10, 0), ("token", 20, 0)]
    assert heard(simulation.advance_to(0.025)) == first
    simulation.abort(request)
    assert simulation.next_event_s == 0.03
    assert heard(simulation.advance_to(1)) == [("token", 30, 0), ("aborted", 30, 0)]
    assert simulation.next_event_s is None
    simulation.abort(request)
    result = simulation.finish()
    assert result.latencies["colocated"].select("aborted", "met_slo").row(0) == (True, False)
    assert result.latencies["colocated"]["ttft_ms"][0] == 10
    assert "1 request aborted" in " ".join(result.summary.warnings)


def test_a_loop_on_the_next_event_can_be_a_client_that_waits():
    simulation, sent = kvreplay.Simulation(**ONE), 1
    simulation.submit(100, 5)
    while (time_s := simulation.next_event_s) is not None:
        for event in simulation.advance_to(time_s):
            if event.kind == "finished" and sent < 3:
                simulation.advance_to(event.now_s + event.front_end_s)
                sent = 1 + simulation.submit(100, 5)
    rows = [{"input_length": 100, "output_length": 5, "timestamp": 0}] * 3
    whole = kvreplay.run(rows, concurrency=1, copies="keep", **ONE).latencies["colocated"]
    ours = simulation.finish().latencies["colocated"]
    assert ours["sent_s"].to_list() == pytest.approx(whole["sent_s"].to_list(), abs=1e-8)


def test_a_request_goes_where_it_is_placed_and_a_repeated_reply_hits():
    simulation = kvreplay.Simulation(**LLAMA, gpus=2)
    simulation.submit(40, 40, "ab", replica=1, reply_ids="cde")
    simulation.advance_to(5)
    for replica in (0, 1):
        simulation.submit(100, 1, "abcdef", replica=replica)
    result = simulation.finish()
    served = result.latencies["colocated"]
    assert (served["replica"].to_list(), served["hit_tokens"].to_list()) == ([1, 0, 1], [0, 0, 64])
    assert result.requests["cached_tokens"].to_list() == [0, 64, 96]
    assert result.summary.serving[0].max_load is None  # no rerun would place them alike


def test_forgetting_evicted_ids_changes_no_request(monkeypatch):
    monkeypatch.setattr(open_cluster, "FEWEST_TO_FORGET", 50)
    results, kept = [], []
    rows = [
        row | {"hash_ids": [(seed % 4, each) for each in row["hash_ids"]]}
        for seed in range(8)
        for row in random_rows(Random(seed % 4))
    ]
    rows = [row | {"timestamp": 500 * n} for n, row in enumerate(rows)]
    for forget in (False, True):
        simulation = kvreplay.Simulation(forget=forget, block_size=SIZE, kv_pool="3ktok", **ONE)
        for row in rows:
            feed(simulation, row)
        kept.append(simulation._open.submitted.tree.blocks)
        results.append(simulation.finish())
    assert results[0].latencies["colocated"].equals(results[1].latencies["colocated"])
    assert kept[1] < kept[0]
    assert [n.code for n in results[1].summary.notices].count("ids_forgotten") == 1


@pytest.mark.parametrize(
    ("act", "cause"),
    [
        (lambda s: s.submit(0, 1), "input_tokens from 1"),
        (lambda s: s.submit(10, 1.5), "got 10 and 1.5"),
        (lambda s: s.submit(100, 1, [1, 2]), "2 ids do not fit 100 tokens in blocks of 16"),
        (lambda s: s.submit(16, 1, [[1]]), "hashable ids"),
        (lambda s: s.submit(16, 40, [1], reply_ids=[2]), "2 reply_ids"),
        (lambda s: s.submit(16, 1, replica=5), "no replica 5"),
        (lambda s: s.submit(16, 1, replica=1), "replica 1 decodes"),
        (lambda s: s.abort(1), "no request 1"),
        (lambda s: s.advance_to(0.5), r"from now \(1\)"),
        (lambda s: s.advance_to(float("inf")), "100 days"),
        (lambda s: s.cluster.set_role(0, "decode"), "only under a Router"),
    ],
)
def test_a_wrong_call_names_its_cause_and_changes_nothing(act, cause):
    simulation = kvreplay.Simulation(**LLAMA, gpus=2, layout="1p1d")
    simulation.submit(16, 2, [7])
    simulation.advance_to(1)
    with pytest.raises(kvreplay.KvreplayError, match=cause):
        act(simulation)
    assert simulation.submit(16, 2, [7]) == 1
    assert simulation.finish().summary.serving[0].completed == 2
    with pytest.raises(kvreplay.UsageError, match="it has finished"):
        simulation.submit(16, 2)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"speedup": 2}, "--speedup is for a trace"), ({"layout": "pd"}, "expected one")],
)
def test_options_that_need_a_trace_are_refused(options, cause):
    with pytest.raises(kvreplay.UsageError, match=cause):
        kvreplay.Simulation(**options)


def test_step_seconds_is_the_simulators_own_time():
    simulation = kvreplay.Simulation(tokens=True, **ONE)
    simulation.submit(300, 3)
    first, _, second, *_ = (event.now_s for event in simulation.advance_to(1))
    prefill, decode = kvreplay.Step(((0, 300),)), kvreplay.Step(decodes=1, decode_context=301)
    assert kvreplay.step_seconds(prefill, **LLAMA) == first
    assert kvreplay.step_seconds(decode, **LLAMA) == pytest.approx(second - first, abs=1e-12)
    with pytest.raises(kvreplay.UsageError, match="raise --max-batch-tokens"):
        kvreplay.step_seconds(kvreplay.Step(((0, 513),)), **LLAMA)
    with pytest.raises(kvreplay.UsageError, match="a token each"):
        kvreplay.step_seconds(kvreplay.Step(decodes=2), **LLAMA)


@pytest.mark.parametrize(
    "options",
    [{}, {"model": "deepseek-v3", "gpu": "h200", "tp": 8, "attention_dp": True, "layout": "1p1d"}],
)
def test_a_cost_model_that_only_calls_super_changes_nothing(options):
    class Same(kvreplay.CostModel):
        def seconds(self, step):
            return super().seconds(step)

    reading = {"time_unit": "ms", "block_size": SIZE, "prompts": "whole"}
    options = {"gpus": 16, "layout": "colocated"} | reading | options
    ours, default = (kvreplay.run(random_rows(Random(1)), cost=c, **options) for c in (Same, None))
    assert ours.latencies[options["layout"]].equals(default.latencies[options["layout"]])


def test_super_is_the_default_cost_in_whichever_branch_it_is_called():
    class Mostly(Flat):
        def seconds(self, step):
            return super().seconds(step)

    class Rarely(kvreplay.CostModel):
        def seconds(self, step):
            return super().seconds(step) if step.decode_context > 9000 else 0.01

    def tpot_ms(cost):
        rows = [{"timestamp": 0, "input_length": 9500, "output_length": 3}]
        return kvreplay.run(rows, cost=cost, **ONE).latencies["colocated"].row(0, named=True)

    assert tpot_ms(Rarely)["tpot_ms"] == tpot_ms(None)["tpot_ms"]
    assert tpot_ms(Mostly) == tpot_ms(Flat)


def test_a_budget_below_a_hybrids_block_is_kept():
    options = {"model": "qwen3.5-35b-a3b", "gpu": "h200", "gpus": 1, "timeline": (0, 99)}
    small = type("Small", (kvreplay.Scheduler,), {"token_budget": lambda *_: 100})
    simulation = kvreplay.Simulation(scheduler=small, **options)
    simulation.submit(3000, 2)
    steps = [
        e["args"] for e in simulation.finish().timeline["traceEvents"] if e.get("cat") == "step"
    ]
    assert max(each["prefill_tokens"] for each in steps) == 100


def test_an_idle_cluster_has_no_next_event_and_is_not_counted_before_its_first_request():
    simulation = kvreplay.Simulation(autoscale="min=1", **ONE)
    simulation.advance_to(100)
    assert simulation.next_event_s is None
    simulation.submit(1000, 100)
    assert simulation.finish().summary.serving[0].pools[0].busy > 0.95


class Counting(kvreplay.Router):
    def __init__(self, log=None, step=1):
        self.log, self.step = log, step

    def route(self, request, replicas):
        self.shared["routed"] += self.step
        return 0


class CountingToo(kvreplay.QueueOrder):
    def priority(self, request, cached_tokens):
        self.shared["queued"] += 1
        return self.shared["routed"], -request.input_tokens


def test_plugins_share_one_copy_and_no_rerun_touches_it(demo):
    mine = Counter()
    plugins = {"router": Counting(mine), "queue": CountingToo, "shared": mine}
    result = kvreplay.run(demo, layout=["colocated", "4p4d"], **plugins)
    ran = result.plugins["colocated"]
    assert ran["shared"] == {"routed": len(demo), "queued": len(demo)}
    assert ran["router"].log is ran["shared"] is ran["queue"][3].shared
    assert (mine, result.plugins["4p4d"]["shared"]["queued"]) == ({}, 2 * len(demo))
    with pytest.raises(kvreplay.UsageError, match="--router-delay repeats"):
        kvreplay.run(demo, router_delay="1s", **plugins)


def test_one_layout_asks_a_plugin_once_a_request_however_badly_it_routes(demo):
    asked = []

    class First(kvreplay.QueueOrder):
        def priority(self, request, cached_tokens):
            asked.append(request.request)
            return 0

    kvreplay.run(demo, router="random", queue=First, layout="colocated")
    assert sorted(asked) == [*range(len(demo))]


def test_a_command_line_gives_a_plugin_its_arguments(demo):
    name = f"{__name__}.Counting:step=3,log=a b"
    result = kvreplay.run(demo, router=name, shared="collections.Counter", layout="colocated")
    ran = result.plugins["colocated"]
    assert (ran["shared"]["routed"], ran["router"].log) == (3 * len(demo), "a b")
    with pytest.raises(kvreplay.PluginError, match="unexpected keyword argument 'steps'"):
        kvreplay.run(demo, router=f"{__name__}.Counting:steps=3")


def test_what_a_router_does_not_define_is_the_defaults(demo):
    class Listens(kvreplay.Router):
        def on_event(self, event, cluster):
            pass

    ours, default = (kvreplay.run(demo, router=r, layout="3p5d") for r in (Listens, "kv-aware"))
    assert ours.latencies["3p5d"].equals(default.latencies["3p5d"])


@pytest.mark.parametrize(
    ("base", "wrong", "right"),
    [
        (kvreplay.Router, "on_events", "on_event"),
        (kvreplay.Router, "route_decoder", "route_decode"),
        (kvreplay.Router, "tick", "tick_s"),
        (kvreplay.Scheduler, "on_finished", "on_finish"),
    ],
)
def test_a_misspelt_method_is_named(demo, base, wrong, right):
    kind = type("Mine", (base,), {wrong: lambda *_: 0, "route": lambda *_: 0})
    with pytest.raises(kvreplay.PluginError, match=f"has {wrong}, .* did you mean {right}\\?"):
        kvreplay.run(demo, **{base.__name__.lower(): kind})


def test_events_come_in_order_of_time_under_a_delay(demo):
    class Hears(kvreplay.Router):
        tick_s = 1.0

        def __init__(self):
            self.events = []

        def on_event(self, event, cluster):
            self.events.append(event)

    result = kvreplay.run(demo, router=Hears, router_delay="3s", layout="colocated")
    events = result.plugins["colocated"]["router"].events
    assert [e.now_s for e in events] == sorted(e.now_s for e in events)
    delays = {(e.kind == "tick", round(e.now_s - e.happened_s, 6)) for e in events}
    assert delays == {(True, 0), (False, 3)}


def test_a_policy_sees_sizes_and_can_be_ranked_again():
    seen = []

    class Flips(kvreplay.EvictionPolicy):
        def rank(self, prefix):
            seen.append((prefix.depth_tokens, prefix.tokens, prefix.bytes, prefix.is_checkpoint))
            return prefix.tokens * (1 if prefix.now_s < 2 else -1)

    def hits(policy):
        prompts = [[1, 2, 3], [1, 4], [5], [1, 2, 3, 9]]
        rows = [
            {"timestamp": n, "input_length": 16 * len(ids), "output_length": 1, "hash_ids": ids}
            for n, ids in enumerate(prompts)
        ]
        options = {"cache": (policy, "4blocks"), "time_unit": "s", "block_size": 16}
        return kvreplay.run(rows, layout="none", **options, **ONE).requests["cached_tokens"][3]

    assert hits(Flips) == 48
    assert seen[:2] == [(48, 48, 48 * 131072, False), (32, 16, 16 * 131072, False)]
    assert hits(type("Again", (Flips,), {"rerank_s": 1})) == 32


def test_a_cache_pins_releases_and_reports_evictions():
    evicted = []
    cache = kvreplay.PrefixCache(capacity_blocks=4, block_size=16, on_evict=evicted.extend)
    pin = cache.pin("abc", 40)
    assert (pin.hit_tokens, len(cache), cache.pin("xy", 32)) == (0, 3, None)
    assert cache.access("xyz", 48) == 0  # only its head fits
    second = cache.pin("abd", 48)
    assert (second.hit_tokens, evicted) == (32, ["x"])
    cache.release(second)
    cache.release(pin)
    cache.access([7, 8, 9], 48)
    assert (evicted, cache.match("abd", 48)) == (["x", "d", "b"], 16)
    with pytest.raises(kvreplay.UsageError, match="released already"):
        cache.release(pin)


def test_a_timeline_names_each_steps_requests(tmp_path):
    rows = [{"timestamp": t, "input_length": 100, "output_length": 3} for t in (0, 15)]
    result = kvreplay.run(rows, time_unit="ms", cost=Flat, timeline=(0, 1), **ONE)
    steps = [e["args"] for e in result.timeline["traceEvents"] if e.get("cat") == "step"]
    assert [each["requests"] for each in steps] == [[0], [0], [0, 1], [1], [1]]
    kvreplay.save(result, tmp_path)
    assert json.loads((tmp_path / "timeline.json").read_text()) == result.timeline


def slowest(result, layout):
    return result.latencies[layout]["longest_gap_ms"].max()


def test_a_sweep_keeps_its_seeds_and_pairs_them_with_a_baseline(demo, tmp_path):
    study = {"traces": demo, "options": {"layout": "colocated", "gpus": 4}, "seeds": 3}
    study |= {"grid": {"router": ["random", "kv-aware"]}, "metrics": {"stall_ms": slowest}}
    found = kvreplay.sweep(study | {"baseline": {"router": "kv-aware"}}, workers=1)
    again = kvreplay.run(demo, router="random", resample=True, seed=2, **study["options"])
    assert found.by_seed["seed"].to_list() == [0, 1, 2] * 2
    assert found.by_seed["stall_ms"][2] == slowest(again, "colocated")
    assert found.table["stall_ms"][0] == pytest.approx(found.by_seed["stall_ms"][:3].mean())
    gains = found.by_seed["hit_rate"][:3] - found.by_seed["hit_rate"][3:]
    half = 4.303 * gains.std() / 3**0.5
    row = found.differences.filter(pl.col("figure") == "hit_rate")
    assert row.select("router", "baseline_point").rows() == [("random", 1)]
    expected = (gains.mean(), gains.mean() - half, gains.mean() + half)
    assert row.select("mean", "low", "high").row(0) == pytest.approx(expected)
    page = kvreplay.save(found, tmp_path).read_text()
    assert f"−{-100 * gains.mean():.1f} ± {100 * half:.1f}" in page
    assert pl.read_parquet(tmp_path / "seeds.parquet").equals(found.by_seed)
    for wrong, cause in (({"router": "llm-d"}, "is not in"), ({"gpu": "h100"}, "axis")):
        with pytest.raises(kvreplay.DataError, match=cause):
            kvreplay.sweep(study | {"baseline": wrong})
