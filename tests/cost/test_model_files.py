"""Model files: a stack of layers, or the flat fields of version 1."""

import json

import msgspec
import pytest

from cost.builders import TINY, cost_of
from kvreplay.cost.catalogue.lookup import load_model
from kvreplay.cost.catalogue.model_file import file_of
from kvreplay.errors import DataError

FLAT = {"version": 1, "name": "m", "layers": 4, "hidden_size": 64, "heads": 4, "kv_heads": 1}
FLAT |= {"head_dim": 16, "ffn_width": 8, "vocab_size": 100, "max_context_tokens": 4096}


@pytest.fixture
def load(tmp_path):
    def written(fields):
        (tmp_path / "m.json").write_text(json.dumps(fields))
        return load_model(tmp_path / "m.json")

    return written


def printed(kind):
    return json.loads(msgspec.json.encode(file_of(TINY[kind])))


@pytest.mark.parametrize("kind", TINY)
def test_a_printed_model_loads_with_the_same_costs(kind, load):
    before, after = (sorted(cost_of(m).operators(9, 7)) for m in (TINY[kind], load(printed(kind))))
    assert before == after


@pytest.mark.parametrize(
    "edit",
    [
        {"layers": 10},
        {"heads": 5},
        {"kv_heads": 3},
        {"ffn_width": 7},
        {"ffn_width": 0},
        {"gated_attention": True},
        {"dtype": "fp8"},
        {"window": {"layers": 1, "tokens": 7}},
        {"experts": {"layers": 4, "count": 9, "active": 1, "width": 8}},
    ],
    ids=str,
)
def test_a_flat_field_beside_a_stack_must_agree_with_it(load, edit):
    both = FLAT | json.loads(json.dumps(file_of(load(FLAT))))
    assert load(both) == load(FLAT)
    with pytest.raises(DataError, match=rf"m\.json.*`{next(iter(edit))}` differs from `stack`"):
        load(both | edit)


def test_tables_that_stay_on_the_host_take_no_hbm(load):
    def weight_bytes(**fields):
        return cost_of(load(FLAT | fields), tp=1).deployment.sharding.rank_weight_bytes

    assert weight_bytes(lookup_parameters=1000) == weight_bytes() + 2000
    assert weight_bytes(lookup_parameters=1000, lookups_on_host=True) == weight_bytes()


def test_version_1_may_give_latent_attention_a_window(load):
    latent = {"kv_rank": 8, "rope_dim": 4, "value_dim": 16}
    model = load(FLAT | {"latent": latent, "window": {"layers": 3, "tokens": 32}})
    deployment = cost_of(model, tp=1).deployment
    assert (deployment.kv_bytes_per_token, deployment.window_tokens) == (24, 3 * 32)


@pytest.mark.parametrize(
    ("stack", "message"),
    [
        ([{"count": 2}], "needs mixers or a feed_forward"),
        ([{"mixers": [{"kind": "lstm"}]}], "lstm"),
        ([{"feed_forward": {"kind": "dense", "width": 8}}], "keeps KV"),
    ],
)
def test_a_bad_stack_is_named_with_its_fault(load, stack, message):
    with pytest.raises(DataError, match=rf"m\.json.*{message}"):
        load(printed("mamba") | {"stack": stack})
