"""`--fail`, `--autoscale` and `--router-delay`, as a user sees them."""

import subprocess
import sys

import pytest

import kvreplay


def test_gpu_hours_leave_out_the_time_that_a_replica_is_down(demo, tmp_path):
    result = kvreplay.run(demo, layout="colocated", gpus=4, tp=2, fail="100s:1:3min")
    layout = result.summary.serving[0]
    assert layout.gpu_hours == pytest.approx((4 * layout.duration_s - 2 * 180) / 3600)
    assert layout.pools[0].replicas_over_time == [(0, 2, 2), (100, 1, 1), (280, 2, 2)]
    assert layout.restarts == result.latencies["colocated"]["restarts"].sum() > 0
    lost = layout.lost_tokens
    causes = lost.routing + lost.capacity + lost.timing + lost.rejected + lost.hit_rule
    assert layout.hit_tokens + causes == result.summary.ceiling.hit_tokens
    kvreplay.save(result, tmp_path)
    assert "Replicas of colocated" in (tmp_path / "report.html").read_text()


class ToTheFirst(kvreplay.Router):
    def route(self, request, replicas):
        return 0


class Oldest(kvreplay.EvictionPolicy):
    def rank(self, prefix):
        return prefix.created


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"fail": "5h:0"}, "--fail 5h:0 changes nothing"),
        ({"fail": ["9min:0", "9min:1"]}, "their pool had no replica left"),
        ({"fail": "9min:0", "router": ToTheFirst}, "to a replica that was not active"),
        ({"fail": ["9s:0", "9s:1"], "concurrency": 2}, "one refusal can shed many"),
        ({"router": ToTheFirst, "layout": "conditional"}, "is not asked to route those"),
    ],
)
def test_what_may_surprise_is_warned_of(demo, options, warning):
    summary = kvreplay.run(demo, **{"layout": "colocated", "gpus": 2} | options).summary
    assert warning in " ".join(summary.warnings)
    assert summary.serving[0].requests == len(demo)


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        (lambda cluster: cluster.set_role(9, "off"), {}, "there is no replica 9"),
        (lambda cluster: cluster.set_role(0, "colocated"), {}, "expected prefill or decode or off"),
        (lambda cluster: cluster.set_role(0, "decode"), {"decode_gpu": "h200"}, "different GPUs"),
        (lambda cluster: cluster.dispatch(kvreplay.Request(0, 0, 1, 1, 0), 0), {}, "is not held"),
    ],
)
def test_an_impossible_command_names_the_plugin_and_the_time(demo, command, options, message):
    class Bossy(kvreplay.Router):
        tick_s = 1

        def on_event(self, event, cluster):
            command(cluster)

    with pytest.raises(kvreplay.PluginError, match=f"Bossy raised .*{message}.* the tick of 0 s"):
        kvreplay.run(demo, router=Bossy, layout="1p1d", gpus=2, **options)


def test_a_plugin_that_is_not_repeatable_is_refused_under_a_delay(demo):
    class Counting(kvreplay.CostModel):
        calls = 0

        def seconds(self, step):
            Counting.calls += 1
            return 0.001 * (1 + Counting.calls % 7)

    with pytest.raises(kvreplay.PluginError, match="did not answer alike both times"):
        kvreplay.run(demo, cost=Counting, layout="1p1d", gpus=2, router_delay="1s")


def test_over_a_day_the_autoscaler_meets_the_slo_on_fewer_gpu_hours(shared, tmp_path):
    made = subprocess.check_output([sys.executable, shared / "cases/make.py", "day"])
    (tmp_path / "day.jsonl").write_bytes(made)
    options = {"model": "qwen3-32b", "dtype": "fp8", "gpu": "h100", "tp": 2, "gpus": 8}
    options |= {"layout": "colocated", "router": "least-loaded"}
    fixed, scaled = (
        kvreplay.run(tmp_path / "day.jsonl", autoscale=each, **options).summary.serving[0]
        for each in (None, "min=1")
    )
    assert scaled.slo_attainment >= 0.95
    assert scaled.gpu_hours < 0.8 * fixed.gpu_hours


def test_compare_says_that_shed_requests_are_left_out():
    row = {"input_length": 100, "output_length": 5, "ttft_ms": 50}
    log = [row | {"timestamp": 1000 * n} for n in range(20)]
    found = kvreplay.compare(
        log, model="qwen3-8b", gpu="h100", gpus=1, fail="9.5s:0"
    ).summary.warnings
    assert "sheds 10 requests" in " ".join(found)


def test_the_policy_that_ran_in_replay_comes_back(demo):
    [ran] = kvreplay.run(demo, cache=(Oldest, "1GB"), layout="none").plugins["replay"]["cache"]
    assert isinstance(ran, Oldest)


def test_tier_weights_must_be_a_pair(demo):
    with pytest.raises(kvreplay.UsageError, match=r"tier_weights is 0\.5; expected \(host, other"):
        kvreplay.run(demo, router=type("One", (ToTheFirst,), {"tier_weights": 0.5}))
