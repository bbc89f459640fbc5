"""Several models in one trace, and what they cost."""

import json
import shlex

import pytest
import yaml

import kvreplay
from kvreplay.cost.catalogue.names import known_model
from kvreplay.errors import DataError, UsageError
from kvreplay.experiment.nodes import PoolShape, Spot, packed

NAMES = {"Qwen/Qwen3-8B": "qwen3-8b", "llama-3.1-8b": "llama-3.1-8b", "fast": "qwen3-14b"}
SMALL = {"gpu": "h100", "gpus": 4, "tp": 1, "layout": "colocated", "workers": 1, "max_seqs": 4}
MAPPED = {"serve_as": {"fast": "qwen3-14b:slo-ttft=9s"}}


def rows_of(names, count=90, gap_ms=70):
    return [
        {"timestamp": gap_ms * n, "model": names[n % len(names)], "team": "ab"[n % 2]}
        | {"input_length": 1030, "output_length": 100, "block_size": 512, "hash_ids": [0, n + 1]}
        for n in range(count)
    ]


ROWS = rows_of(list(NAMES))


@pytest.fixture(scope="module")
def fleet():
    return kvreplay.plan(ROWS, **SMALL, **MAPPED, price={"h100": 2.5}, emit="vllm")


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("hosted_vllm/Qwen/Qwen3-32B", "qwen3-32b"),
        ("meta-llama/Meta-Llama-3.1-8B-Instruct", "llama-3.1-8b"),
        ("qwen3:32b", "qwen3-32b"),
        ("Qwen/Qwen3-8B:sql-adapter", "qwen3-8b"),
        ("Qwen/Qwen3-30B-A3B-Instruct-2507", "qwen3-30b-a3b-instruct-2507"),
        ("Qwen/Qwen3-32B-FP8", None),
        ("claude-sonnet-4", None),
    ],
)
def test_a_name_is_known_by_its_model_or_its_checkpoint(name, model):
    assert known_model(name) == model


def test_each_models_answer_is_that_of_its_own_requests(fleet):
    for name, model in NAMES.items():
        own = [row for row in ROWS if row["model"] == name]
        slo = {"slo_ttft": "9s"} if name == "fast" else {}
        alone = kvreplay.plan(own, model=model, **SMALL, **slo, price={"h100": 2.5}, emit="vllm")
        winner = fleet.summary.models[model]
        assert (winner.name, winner.serving) == (
            alone.summary.winner.name,
            alone.summary.winner.serving,
        )
        assert (
            kvreplay.run(ROWS, **winner.options).summary.serving[0].ttft_ms
            == winner.serving.ttft_ms
        )


def test_the_fleet_is_the_sum_and_its_bill_follows(fleet):
    gpus = sum(each.gpus for each in fleet.summary.models.values())
    assert (fleet.summary.fleet.gpus, fleet.summary.fleet.nodes, fleet.summary.fleet.idle_gpus) == (
        gpus,
        1,
        8 - gpus,
    )
    assert (fleet.summary.bill.price_per_hour, fleet.summary.bill.price_per_month) == (
        2.5 * gpus,
        730 * 2.5 * gpus,
    )
    assert (fleet.summary.trace.requests, fleet.summary.trace.duration_s) == (
        90,
        pytest.approx(6.23),
    )
    whole = kvreplay.plan(ROWS, **SMALL, **MAPPED, price={"h100": 2.5}, whole_nodes=True).summary
    assert (whole.fleet.gpus, whole.bill.price_per_hour) == (gpus, 20)


def test_every_model_is_launched_on_gpus_and_ports_of_its_own(fleet):
    lines = [shlex.split(each.line) for each in fleet.summary.launch.commands]
    devices = [words[1] for words in lines if words[0] == "env"]
    ports = [words[words.index("--port") + 1] for words in lines]
    assert devices == [f"CUDA_VISIBLE_DEVICES={gpu}" for gpu in range(3)]
    assert ports == ["8000", "8001", "8002"]


@pytest.mark.parametrize(
    ("stack", "kind"), [("dynamo", "DynamoGraphDeployment"), ("llm-d", "HTTPRoute")]
)
def test_one_manifest_has_every_model(stack, kind):
    manifest = kvreplay.plan(ROWS, **SMALL, **MAPPED, emit=stack).summary.launch.manifest
    found = [each for each in yaml.safe_load_all(manifest) if each["kind"] == kind]
    assert [each["metadata"]["name"] for each in found] == [
        "kv-llama-3-1-8b",
        "kv-qwen3-14b",
        "kv-qwen3-8b",
    ]
    if stack == "llm-d":
        assert found[1]["spec"]["rules"][0]["matches"][0]["path"]["value"] == "/kv-qwen3-14b"


def test_replicas_are_packed_by_kind_size_and_ram():
    pools = [
        PoolShape("a", 1, 8, 3),
        PoolShape("b", 2, 4, 1),
        PoolShape("a", 4, 8, 1, 0.6),
        PoolShape("a", 2, 8, 1, 0.6),
    ]
    spots = [
        Spot(0, 0, 4),
        Spot(0, 0, 5),
        Spot(0, 0, 6),
        Spot(1, 2, 0),
        Spot(2, 0, 0),
        Spot(3, 1, 0),
    ]
    assert packed(pools) == spots


def served_by(rows, **options):
    summary = kvreplay.run(rows, gpu="h100", layout="none", **options).summary
    parts = summary.models.values() or [summary]
    return {each.settings["model"]: each.trace.requests for each in parts}


def test_who_serves_a_name():
    assert served_by(rows_of(["Qwen/Qwen3-8B", None])) == {"qwen3-8b": 90}
    assert served_by(rows_of(["claude-a", "claude-b"])) == {"qwen3-coder-30b-a3b": 90}
    assert served_by(ROWS, model="qwen3-32b") == {"qwen3-32b": 90}
    assert served_by(ROWS, serve_as="fast=Qwen3_8B") == {"llama-3.1-8b": 30, "qwen3-8b": 60}
    both = {"model": "qwen3-32b", "serve_as": "llama-3.1-8b=qwen3-8b"}
    assert served_by(ROWS, **both) == {"qwen3-32b": 30, "qwen3-8b": 60}
    assert served_by(ROWS, where=["model=Qwen/Qwen3-8B", "team=a"]) == {"qwen3-8b": 15}


@pytest.mark.parametrize(
    ("call", "options", "error", "words"),
    [
        (kvreplay.run, {}, DataError, "not known: 'fast'. Say what serves each"),
        (kvreplay.run, MAPPED | {"kv_pool": "9GB"}, UsageError, "--kv-pool is of one model"),
        (kvreplay.run, {"serve_as": "fast=qwen3-14b:tp=3"}, kvreplay.KvreplayError, "^qwen3-14b: "),
        (
            kvreplay.run,
            {"where": "team=c"},
            DataError,
            "no request has 'c' as its team; they have 'a', 'b'",
        ),
        (kvreplay.curve, MAPPED, UsageError, "this command is for one"),
    ],
)
def test_what_is_not_known_is_refused(call, options, error, words):
    with pytest.raises(error, match=words):
        call(ROWS, **options)


@pytest.mark.parametrize("name", ["all.parquet", "all.jsonl"])
def test_convert_keeps_the_models_and_picks_by_a_column(cli, tmp_path, name):
    (source := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    assert cli("convert", source, "--where", "team=b", "--out", tmp_path / name).status == 0
    assert served_by(tmp_path / name, **MAPPED) == dict.fromkeys(NAMES.values(), 15)
    assert kvreplay.read_trace(tmp_path / name).tags == {}


def test_a_run_of_several_models_is_saved_and_drawn(tmp_path):
    result = kvreplay.run(ROWS, gpu="h100", gpus=2, tp=1, layout="colocated", **MAPPED)
    assert [each.pools[0].model for each in result.summary.serving] == sorted(NAMES.values())
    assert result.summary.ceiling.hit_tokens == 3 * 29 * 512
    assert result.requests.group_by("served_by").len()["len"].to_list() == [30] * 3
    assert "3 models take 6 × h100 on 1 node" in kvreplay.save(result, tmp_path / "run").read_text()


API = "input=3,output=15,cache_read=0.3,cache_write=3.75,cache_write_1h=6"
# One prefix of two blocks, used again after 4 minutes and then after 26.
TURNS = [
    {
        "timestamp": 60_000 * minute,
        "input_length": 1100,
        "output_length": 200,
        "block_size": 512,
        "hash_ids": [1, 2],
    }
    for minute in (0, 4, 30)
]
SHORT = (1024 * 0.3 + 2276 * 3.75 + 600 * 15) / 1e6
LONG = (2048 * 0.3 + 1252 * 6 + 600 * 15) / 1e6


def test_an_apis_bill_is_the_sum_by_hand():
    curve = kvreplay.curve(TURNS, api_price=API, time_unit="ms").summary
    assert [each.cost for each in curve.api_cost] == pytest.approx([SHORT, LONG])
    assert curve.api_cost[0].cost_without_caching == pytest.approx((3300 * 3 + 600 * 15) / 1e6)
    assert [each.code for each in curve.notices] == ["ttl_outlasts_trace"]
    plan = kvreplay.plan(
        TURNS, model="qwen3-8b", **SMALL, api_price=API, price="h100=2", time_unit="ms"
    )
    short = plan.summary.api_cost[0]
    assert (short.price_per_month, short.break_even_load) == pytest.approx(
        (1460 * SHORT, 1 / SHORT)
    )


def test_a_days_bill_follows_the_load():
    row = {"input_length": 100, "output_length": 400}
    quiet = [row | {"timestamp": 60_000 * n} for n in range(1440)]
    peak = [row | {"timestamp": 43_210_000 + 400 * n} for n in range(300)]
    plan = kvreplay.plan(
        quiet + peak, model="qwen3-8b", **SMALL, price="h100=2", time_unit="ms"
    ).summary
    assert plan.winner.gpus == 2
    # One of 48 periods needs the second GPU.
    assert plan.bill.following_per_hour == pytest.approx(2 + 2 * 1800 / 86_340)
    assert plan.bill.following_per_month == pytest.approx(730 * plan.bill.following_per_hour)


def test_a_tier_is_as_small_as_will_do_and_saves_what_a_plan_without_it_takes():
    rows = [
        {"timestamp": 250 * n, "input_length": 16 * 512 + 9, "output_length": 2, "block_size": 512}
        | {"hash_ids": [n % 12 * 100 + block for block in range(16)]}
        for n in range(400)
    ]
    options = SMALL | {
        "model": "llama-3.1-8b",
        "kv_pool": "20000tokens",
        "slo_ttft": "400ms",
        "warmup": 0.2,
    }
    options |= {"gpus": 8, "router": "cache-aware"}
    without = kvreplay.plan(rows, **options, price={"h100": 2}).summary.winner
    plan = kvreplay.plan(
        rows, **options, tier="host:64GB", price={"h100": 2, "host": "10/TB"}
    ).summary
    (tier,) = plan.tiers
    assert (tier.spec, plan.winner.gpus, tier.gpus_saved) == ("host:16GB", 1, without.gpus - 1)
    assert tier.gpus_saved > 0
    assert tier.saved_per_hour == pytest.approx(2 * without.gpus - 2 - 0.16)


def test_diff_says_what_changed(cli, fleet, tmp_path):
    busier = kvreplay.plan(rows_of(list(NAMES), 180, 35), **SMALL, **MAPPED, price={"h100": 2.5})
    old, new = (
        kvreplay.save(*each).parent for each in ((fleet, tmp_path / "a"), (busier, tmp_path / "b"))
    )
    found = json.loads(cli("diff", old, new, "--json", "--out", tmp_path / "c").out)
    sections = ("traffic", "changed_settings", "answer")
    changes = {(e["model"], e["name"]): (e["old"], e["new"]) for s in sections for e in found[s]}
    assert changes[None, "requests"] == (90, 180)
    assert changes[None, "emit"] == ("vllm", None)
    assert changes[None, "gpus"] == (fleet.summary.fleet.gpus, busier.summary.fleet.gpus)
    assert changes["qwen3-8b", "gpus"] == tuple(
        p.summary.models["qwen3-8b"].gpus for p in (fleet, busier)
    )
    assert "The answer goes from" in (tmp_path / "c" / "report.html").read_text()
    assert (
        kvreplay.diff(old, fleet).summary.sentence
        == "The answer is the same. The traffic is the same. No setting changed."
    )
    assert "which saving there would replace" in cli("diff", old, new, "--out", old).err


def test_diff_refuses_unlike_and_damaged_folders(cli, fleet, tmp_path):
    plan = kvreplay.save(fleet, tmp_path / "plan").parent
    run = kvreplay.save(kvreplay.run(TURNS, layout="none"), tmp_path / "run").parent
    assert "expected two runs or two plans" in cli("diff", plan, run).err
    (run / "requests.parquet").write_bytes(b"PAR1")
    assert "requests.parquet is damaged" in cli("diff", run, run).err


def test_a_sweep_of_plans_answers_each_trace(fleet, tmp_path):
    options = {name: value for name, value in SMALL.items() if name not in ("workers", "gpu")}
    options |= {
        "serve_as": ["fast=qwen3-14b:slo-ttft=9s"],
        "gpu": "h100",
        "price": "h100=2.5",
        "emit": "vllm",
    }
    traces = {"old": ROWS, "new": rows_of(list(NAMES), 180, 35)}
    study = {
        "command": "plan",
        "traces": traces,
        "options": options,
        "grid": {"kv_dtype": ["bf16", "fp8"]},
    }
    swept = kvreplay.sweep(study, resume=tmp_path, workers=1)
    first = swept.table.filter(point=0)
    assert first["gpus_used"].to_list() == [
        fleet.summary.fleet.gpus,
        *(w.gpus for w in fleet.summary.models.values()),
    ]
    old, new = swept.summary.recommendations
    more = (
        swept.table.filter(point=new.point)["gpus_used"][0]
        - swept.table.filter(point=old.point)["gpus_used"][0]
    )
    assert (old.trace, old.change, swept.summary.best_point) == ("old", "", None)
    assert new.change.startswith(
        f"Against old: {more} GPUs more, {1825 * more:,} a month more, +100.0% requests"
    )
    assert "ranked by the lowest price" in kvreplay.save(swept, tmp_path).read_text()
    assert kvreplay.sweep(study, resume=tmp_path, workers=1).reused == 4


def test_a_sweep_of_runs_ranks_within_each_trace_and_model(tmp_path):
    traces = {
        "calm": rows_of(list(NAMES)[:2], gap_ms=900),
        "busy": rows_of(list(NAMES)[:2], gap_ms=250),
    }
    options = {"gpu": "h100", "gpus": 1, "layout": "colocated"}
    swept = kvreplay.sweep(
        {"traces": traces, "options": options, "grid": {"max_seqs": [1, 64]}}, workers=1
    )
    assert [(each.question, each.point) for each in swept.summary.recommendations][2:] == [
        ("busy, llama-3.1-8b", 3),
        ("busy, qwen3-8b", 3),
    ]
    assert "trace matters most" not in kvreplay.save(swept, tmp_path).read_text()


BOTH = ["lora=model", "model=model"]


def test_adapters_in_a_name_share_no_prefix():
    def ceiling(names, **options):
        return kvreplay.run(rows_of(names), layout="none", **options).summary.ceiling.hit_tokens

    assert ceiling(["qwen3-8b", "Qwen/Qwen3-8B"]) == 89 * 512
    assert ceiling(["qwen3-8b:sql", "qwen3-8b:chat", "qwen3-8b"]) == 87 * 512
    assert ceiling(["a", "b"], serve_as=["A=qwen3-8b", "B=qwen3-8b"], column=BOTH) == 88 * 512


@pytest.mark.parametrize(
    ("names", "serve_as", "words"),
    [
        (["qwen3-8b"], "qwen3-8=qwen3-32b", "no request names 'qwen3-8'; they name 'qwen3-8b'"),
        (["Qwen/Qwen3-32B-AWQ"], [], "not known: 'Qwen/Qwen3-32B-AWQ'"),
        (["Qwen/Qwen3-32B-FP8", "qwen3-32b"], [], "not known: 'Qwen/Qwen3-32B-FP8'"),
        (["qwen3-32b:q4_K_M"], [], "not known: 'qwen3-32b:q4_K_M'"),
        (["app", "qwen3-8b"], "app=qwen3-8b:slo-ttft=8s", "not to those that name 'qwen3-8b'"),
    ],
)
def test_no_request_is_served_by_a_guess(names, serve_as, words):
    with pytest.raises(kvreplay.KvreplayError, match=words):
        kvreplay.run(rows_of(names), serve_as=serve_as)


def test_a_model_with_one_burst_is_billed_over_the_whole_log():
    row = {"input_length": 100, "output_length": 400}
    quiet = [row | {"timestamp": 60_000 * n, "model": "qwen3-8b"} for n in range(1441)]
    burst = [row | {"timestamp": 7_200_000 + 400 * n, "model": "qwen3-14b"} for n in range(301)]
    options = SMALL | {"price": "h100=2", "time_unit": "ms", "api_price": "input=1,output=2"}
    plan = kvreplay.plan(quiet + burst, **options).summary
    alone = kvreplay.plan(quiet + burst, where="model=qwen3-14b", **options).summary
    more = alone.winner.gpus - 1
    assert more > 0
    assert alone.bill.following_per_hour == pytest.approx(2 + 2 * more * 120 / 86_400)
    assert alone.api_cost[0].price_per_hour == pytest.approx(301 * 900e-6 / 24)
    assert plan.bill.following_per_hour == pytest.approx(2 + alone.bill.following_per_hour)
    assert plan.api_cost[0].price_per_hour == pytest.approx(1742 * 900e-6 / 24)


def test_a_smaller_replica_fills_an_earlier_gap():
    spots = packed([PoolShape("a", 5, 8, 2), PoolShape("a", 3, 8, 2)])
    assert spots == [Spot(0, 0, 0), Spot(0, 1, 0), Spot(1, 0, 5), Spot(1, 1, 5)]


def test_diff_sets_one_models_plan_beside_its_part_of_a_fleet(fleet):
    alone = kvreplay.plan(ROWS, where="model=fast", model="qwen3-14b", **SMALL, price="h100=2.5")
    found = kvreplay.diff(alone, fleet).summary
    own = {e.name: (e.old, e.new) for e in found.changed_settings if e.model == "qwen3-14b"}
    assert own == {"slo_ttft": ("2s", "9s")}
    assert "n/a" not in found.sentence


def test_an_fp8_checkpoint_is_its_model_in_fp8():
    settings = kvreplay.run(rows_of(["Qwen/Qwen3-14B-FP8"]), layout="none").summary.settings
    assert (settings["model"], settings["dtype"]) == ("qwen3-14b", "fp8")
