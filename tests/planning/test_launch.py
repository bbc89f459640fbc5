"""`--emit` and nodes. The engines' parsers have accepted the flags of launch_cases.py."""

import json
import shlex
from pathlib import Path

import pytest
import yaml

import kvreplay
from kvreplay.cost.catalogue.lookup import model_names
from kvreplay.errors import DeploymentError, UsageError
from kvreplay.experiment.layouts import Layout
from kvreplay.experiment.nodes import Nodes
from kvreplay.launch.checkpoint import listed_checkpoints
from planning.launch_cases import CASES, launch_of, launch_with, words_of
from planning.small_traces import LLAMA, chat_rows, write_rows

ACCEPTED = json.loads(Path(__file__).with_name("accepted_flags.json").read_text())
SMALL = LLAMA | {"gpus": 8, "tp": 1, "workers": 1}


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("case", CASES)
def test_every_flag_is_one_that_the_named_release_has_parsed(engine, case):
    launch = launch_of(engine, case)
    assert launch.release == ACCEPTED[engine]["release"]
    for command in launch.commands:
        known = ACCEPTED[engine]["router" if command.role == "router" else "server"]
        assert {word for word in words_of(command) if word.startswith("--")} <= set(known)


def test_every_real_model_has_a_checkpoint():
    assert set(model_names()) ^ set(listed_checkpoints()) == {"qwen3-coder-30b-a3b-ffn6144"}


def test_emit_implies_the_engine_and_a_name_stays_one_word(cli, tmp_path):
    name, trace = "my $(model); v'2", write_rows(tmp_path / "t.jsonl", chat_rows(0))
    options = ["--model", "llama-3.1-8b", "--gpu", "h100", "--gpus", 4, "--tp", 1, "--workers", 1]
    out = cli(
        "plan", trace, *options, "--emit", "sglang", "--checkpoint", name, "--out", tmp_path / "o"
    ).out
    line = next(each for each in out.splitlines() if " sglang serve " in each)
    assert shlex.split(line)[5] == name
    assert line in (tmp_path / "o" / "commands.txt").read_text().splitlines()
    assert "--engine sglang" in out.splitlines()[-1]
    with pytest.raises(UsageError, match="a pod cannot load"):
        kvreplay.plan(trace, **SMALL, emit="dynamo", checkpoint=name)
    kvreplay.save(plan := kvreplay.plan(trace, **SMALL, emit="llm-d"), tmp_path / "o")
    assert (tmp_path / "o" / "manifest.yaml").read_text() == plan.summary.launch.manifest
    assert not (tmp_path / "o" / "commands.txt").exists()


@pytest.mark.parametrize(
    ("stack", "routers"),
    [("vllm", 3), ("sglang", 3), ("dynamo", 3), ("llm-d", 2), (None, 5)],
)
def test_a_stacks_own_routers_are_searched(stack, routers):
    plan = kvreplay.plan(chat_rows(0), **SMALL, layout="colocated", emit=stack).summary
    assert plan.search.deployments == 1 + 7 * routers
    assert stack in plan.stacks or (stack is None and plan.stacks)


@pytest.mark.parametrize(
    "asked",
    [{"router": ["cache-aware", "lmetric"]}, {"layout": ["pd", "conditional"]}, {"ttl": "1h"}],
)
def test_what_was_asked_for_is_refused_only_with_emit(asked):
    assert kvreplay.plan(chat_rows(0), **SMALL, **asked).summary.winner
    with pytest.raises(DeploymentError, match="--emit vllm: "):
        kvreplay.plan(chat_rows(0), **SMALL, **asked, emit="vllm")


def test_a_plan_that_no_stack_runs_says_why():
    plan = kvreplay.plan(chat_rows(0), **SMALL, ttl="1h").summary
    assert plan.stacks == []
    assert "has no --ttl" in plan.stack_sentence


def manifest(stack, **options):
    text = launch_with(stack, **{"model": "llama-3.1-8b", "gpu": "h100"} | options).manifest
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(text)}


def after(words, flag):
    return words[words.index(flag) + 1]


def test_dynamos_manifest():
    options = CASES["wide decode"] | {"router": "kv-aware:overlap_credit=2"}
    (graph,) = manifest("dynamo", **options).values()
    front, prefill, decode = graph["spec"]["components"]
    (router,), (first,), (second,) = (
        each["podTemplate"]["spec"]["containers"] for each in (front, prefill, decode)
    )
    assert [
        after(router["args"], f) for f in ("--router-mode", "--router-kv-overlap-score-credit")
    ] == ["kv", "2"]
    assert [(e["type"], e["replicas"], e.get("multinode")) for e in (prefill, decode)] == [
        ("prefill", 2, None),
        ("decode", 1, {"nodeCount": 2}),
    ]
    # 1 TB is 932 GiB, and each GPU gets 8 more. The decode replica's lies on two nodes.
    assert first["resources"] == {
        "limits": {"nvidia.com/gpu": "8"},
        "requests": {"memory": "996Gi"},
    }
    assert second["resources"]["requests"] == {"memory": "530Gi"}
    assert json.loads(after(first["args"], "--kv-events-config"))["enable_kv_cache_events"]
    assert after(second["args"], "--data-parallel-size") == "16"


def test_llm_ds_manifest():
    tiers = ["host:100GB", "store:1TiB:5GB/s:shared:write-through"]
    found = manifest("llm-d", engine="sglang", layout="3p1d", tp=2, router="llm-d", tier=tiers)
    name = "kv-llama-3-1-8b"
    prefill, decode = (
        found["Deployment", f"{name}-{role}"]["spec"] for role in ("prefill", "decode")
    )
    assert (prefill["replicas"], decode["replicas"]) == (3, 1)
    selector = found["InferencePool", name]["spec"]["selector"]["matchLabels"]
    assert selector.items() <= decode["template"]["metadata"]["labels"].items()
    pod = decode["template"]["spec"]
    assert (
        f"--model-server-port={after(pod['containers'][0]['args'], '--port')}"
        in pod["initContainers"][0]["args"]
    )
    claim = found["PersistentVolumeClaim", f"{name}-store"]["spec"]
    assert claim["resources"]["requests"]["storage"] == "1024Gi"
    config = yaml.safe_load(found["ConfigMap", f"{name}-epp"]["data"]["config.yaml"])
    gate = {each["type"]: each.get("parameters") for each in config["plugins"]}[
        "prefix-cache-affinity-filter"
    ]
    assert gate["maxTTFTPenaltyMs"] * gate["peakPrefillThroughput"] / 1000 == 18 * 15_928
    assert [
        [ref["pluginRef"] for ref in each["plugins"]] for each in config["schedulingProfiles"]
    ] == [
        ["prefill-filter", "prefix-cache-affinity-filter", "token-load-scorer"],
        ["decode-filter", "active-request-scorer"],
    ]


def test_nodes_by_hand():
    shared, apart = Nodes((2, 4), (8, 8), True), Nodes((2, 4), (8, 4), False)
    assert [spot[1:] for spot in shared.spots(Layout(3, 1))] == [(0, 4), (0, 6), (1, 0), (0, 0)]
    assert (shared.idle_gpus(Layout(3, 1)), apart.idle_gpus(Layout(3, 1))) == (6, 2)
    assert shared.lost_with(Layout(3, 1), 0, 1) == [0, 1, 3]
    for nodes in (shared, apart, Nodes((16, 1), (8, 8), True)):
        for layout in (Layout(p, d) for p in range(1, 10) for d in range(1, 10)):
            assert nodes.are_full(layout) == (nodes.idle_gpus(layout) == 0)


def test_a_report_gives_the_nodes(cli, demo_path):
    out = cli(
        "run", demo_path, "--gpu", "b200", "--gpus", 132, "--tp", 4, "--layout", "colocated"
    ).out
    assert "colocated takes 17 nodes (colocated 16.5), with 4 GPUs idle" in out


@pytest.mark.parametrize("exhaustive", [False, True])
@pytest.mark.parametrize(("spare", "gpus"), [(0, 8), (1, 16)])
def test_whole_nodes_are_bought_and_lost(exhaustive, spare, gpus):
    options = SMALL | {"gpus": 20, "router": "least-loaded", "exhaustive": exhaustive}
    assert kvreplay.plan(chat_rows(0), **options, spare=spare).summary.winner.gpus < 8
    winner = kvreplay.plan(chat_rows(0), **options, spare=spare, whole_nodes=True).summary.winner
    assert (winner.gpus, winner.serving.idle_gpus) == (gpus, 0)


def test_host_tiers_must_fit_a_nodes_ram(root, tmp_path):
    plan = kvreplay.plan(
        chat_rows(0), **SMALL, tier="host:1TB", layout="colocated", router="random"
    )
    assert (
        plan.summary.search.deployments == 8 + 4 + 3 * 8
    )  # without, whole, and three smaller sizes
    assert "so they are tried on 4 GPUs at most" in " ".join(plan.summary.warnings)
    with pytest.raises(DeploymentError, match="host caches take 64 TB on a node of h100"):
        kvreplay.plan(chat_rows(0), **SMALL, tier="host:8TB", whole_nodes=True)
    text = (root / "src/kvreplay/cost/catalogue/data/gpus/h100.toml").read_text()
    (gpu := tmp_path / "gpu.toml").write_text(f"node_memory_bytes = 500_000_000_000\n{text}")
    options = LLAMA | {"gpu": gpu, "tp": 1, "tier": "host:200GB", "layout": "colocated"}
    assert kvreplay.run(chat_rows(0), **options, gpus=2).summary.serving[0].nodes == 1
    with pytest.raises(DeploymentError, match="600 GB on a node of h100, and it has 500 GB"):
        kvreplay.run(chat_rows(0), **options, gpus=3)


def test_a_spare_that_is_a_whole_pool_is_named_as_the_cause():
    plan = kvreplay.plan(chat_rows(0), **SMALL, whole_nodes=True, spare=1, layout="colocated")
    assert plan.summary.sentence.endswith(
        "with --spare 1, a pool loses all its replicas. Try a larger --gpus."
    )


def test_a_router_that_leaves_no_pd_to_search_says_so():
    options = SMALL | {"emit": "sglang", "router": "cache-aware"}
    plan = kvreplay.plan(chat_rows(0), **options).summary
    assert plan.pd is None
    assert "under PD it routes by least-loaded" in " ".join(plan.warnings)
    with pytest.raises(DeploymentError, match="under PD it routes by least-loaded"):
        kvreplay.plan(chat_rows(0), **options, layout="pd")
