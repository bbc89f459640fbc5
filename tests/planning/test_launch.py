"""`--emit`. launch_cases.py has the deployments, whose flags the engines' parsers have accepted."""

import json
import shlex
from pathlib import Path

import pytest

import kvreplay
from planning.launch_cases import CASES, launch_of
from planning.small_traces import LLAMA, chat_rows, write_rows

ACCEPTED = json.loads(Path(__file__).with_name("accepted_flags.json").read_text())


def flags(command):
    words = shlex.split(command.line)
    return {
        w: after for w, after in zip(words, [*words[1:], ""], strict=True) if w.startswith("--")
    }


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("case", CASES)
def test_every_flag_is_one_that_the_named_release_has_parsed(engine, case):
    launch = launch_of(engine, case)
    assert launch.release == ACCEPTED[engine]["release"]
    for command in launch.commands:
        known = ACCEPTED[engine]["router" if command.role == "router" else "server"]
        assert set(flags(command)) <= set(known)


def test_each_pool_gets_its_own_parallelism_and_each_node_a_command():
    prefill, *decode, router = launch_of("vllm", "wide decode").commands
    assert flags(prefill)["--tensor-parallel-size"] == "8"
    assert "kv_producer" in flags(prefill)["--kv-transfer-config"]
    assert [flags(each)["--node-rank"] for each in decode] == ["0", "1"]
    sizes = [flags(decode[0])[f"--{kind}-parallel-size"] for kind in ("tensor", "data")]
    assert (sizes, flags(decode[0])["--max-num-seqs"]) == (["1", "16"], "32")
    assert (router.line.count("--prefill "), router.line.count("--decode ")) == (2, 1)
    _, first, *_ = launch_of("sglang", "wide decode").commands
    assert [flags(first)[f] for f in ("--tp-size", "--attn-dp-size", "--max-running-requests")] == [
        "16",
        "16",
        "512",
    ]


@pytest.mark.parametrize(
    ("engine", "case", "words"),
    [
        ("vllm", "odd", "EP 2 becomes 4"),
        ("vllm", "odd", "no conditional PD"),
        ("sglang", "odd", "ssd tier"),
        ("sglang", "odd", "cannot set up kv-aware"),
        ("vllm", "plain", "only a name"),
    ],
)
def test_what_cannot_be_expressed_is_said(engine, case, words):
    assert words in " ".join(launch_of(engine, case).not_expressed)


def test_emit_implies_the_engine_and_a_name_stays_one_word(cli, tmp_path, root):
    model = (root / "src/kvreplay/cost/catalogue/data/models/llama-3.1-8b.toml").read_text()
    name = "my $(model); v'2"
    (file := tmp_path / "m.toml").write_text(model.replace('"llama-3.1-8b"', json.dumps(name)))
    trace = write_rows(tmp_path / "t.jsonl", chat_rows(0))
    out = cli(
        "plan",
        trace,
        "--model",
        file,
        "--gpu",
        "h100",
        "--gpus",
        4,
        "--tp",
        1,
        "--emit",
        "sglang",
        "--workers",
        1,
    ).out
    [line] = [each for each in out.splitlines() if each.startswith("sglang serve")][:1]
    assert shlex.split(line)[3] == name
    assert "--engine sglang" in out.splitlines()[-1]
    other = kvreplay.plan(trace, **LLAMA, gpus=4, tp=1, emit="sglang", engine="vllm", workers=1)
    assert "not made with sglang's rules" in other.summary.launch.not_expressed[0]
