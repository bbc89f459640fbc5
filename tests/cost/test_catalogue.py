"""Models and GPUs: the catalogue, Hugging Face configs and users' files."""

import csv
import json
import re
import sys
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from cost.sample_configs import MIXTRAL_PARAMS, load_config
from kvreplay.cost.catalogue.lookup import gpu_names, load_gpu, load_model, model_names
from kvreplay.cost.catalogue.model_file import file_of
from kvreplay.errors import DataError, UsageError
from kvreplay.report.terminal.catalogue import model_summary

LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}
# Folders of ../shared/configs. The catalogue has each under its name, less a suffix.
CATALOGUED = (
    *("DeepSeek-V4-Flash", "Kimi-K3", "Kimi-Linear-48B-A3B-Base", "GLM-5.2", "MiniMax-M3"),
    *("Gemma-3-27B", "Gemma-4-26B-A4B", "Nemotron-3-Nano-30B-A3B", "Nemotron-3-Ultra-550B"),
    *("Mistral-Large-3-675B", "Mistral-Small-4-119B", "Devstral-2-123B", "Qwen3.6-27B-NVFP4"),
    *("Qwen3.5-4B", "MiMo-V2-Flash"),
)
# Billions of parameters that a safetensors total has and kvreplay leaves out, where over 1% of it:
# a vision tower, and in Qwen an MTP layer with its 512 experts too.
UNSERVED_B = {"Gemma-3-27B": 0.42, "Qwen3.8-Flash-Next": 512 * 3 * 2560 * 640 / 1e9}


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def parts_of(model):
    """All but the order of its layers."""
    return file_of(model) | {"stack": (model.mixers, model.feed_forwards, model.projections)}


@pytest.fixture
def config(tmp_path):
    def write(fields):
        path = tmp_path / "config.json"
        path.write_text(json.dumps(fields))
        return path

    return write


def test_every_public_config_gives_the_expected_sizes_and_the_catalogues_model(shared):
    expected = rows(shared / "models/expected.csv")
    assert len(expected) == len(list(shared.glob("models/*.json")))
    for row in expected:
        model = load_model(shared / f"models/{row['model']}.json")
        assert parts_of(load_model(row["model"])) == parts_of(
            replace(model, name=row["model"].lower())
        )
        found = model_summary(model)
        assert found["parameters"] / 1e9 == pytest.approx(float(row["computed_total_b"]), abs=0.006)
        active = float(row["computed_active_b"])
        assert found["active_parameters"] / 1e9 == pytest.approx(active, abs=0.006)
        assert found["kv_bytes_per_token"] == int(row["kv_bytes_per_token_bf16"])
        assert found["window_kv_bytes_per_token"] == int(row["sliding_kv_bytes_per_token_bf16"])
        assert found["indexer_bytes_per_token"] == int(row["indexer_bytes_per_token_fp8"])
        assert model.window[0] == int(row["window"])
        state = sum(layers * kind.state_values for kind, layers in model.recurrent.items())
        assert state == int(row["linear_state_elems_per_seq"])


def test_every_recent_config_gives_the_expected_sizes(shared):
    expected = rows(shared / "configs/expected.csv")
    assert len(expected) == len(list(shared.glob("configs/*/")))
    for row in expected:
        model = load_model(shared / "configs" / row["model"])
        found = model_summary(model)
        assert found["kv_bytes_per_token"] == int(row["kv_bytes_per_token_bf16"])
        assert found["window_kv_bytes_per_token"] == int(row["window_kv_bytes_per_token_bf16"])
        assert found["state_bytes_per_sequence"] == int(row["recurrent_state_bytes_per_seq"])
        assert model.window[0] == int(row["window_tokens"])
        if row["total_params_b"] and row["total_basis"] != "model name":
            total_b = found["parameters"] / 1e9 + UNSERVED_B.get(row["model"], 0)
            assert total_b == pytest.approx(float(row["total_params_b"]), rel=0.01), row["model"]


@pytest.mark.parametrize("folder", CATALOGUED)
def test_a_recent_model_of_the_catalogue_equals_its_config(shared, folder):
    name = folder.lower().removesuffix("-base").removesuffix("-nvfp4")
    model = replace(load_model(shared / "configs" / folder), name=name)
    if folder.endswith("NVFP4"):
        model = replace(model.with_dtype("bf16", False), kv_dtype=None, head_dtype="bf16")
    assert parts_of(load_model(name)) == parts_of(model)


def test_the_manuals_model_files_load(root, tmp_path):
    texts = re.findall(r"```toml\n(.*?)```", (root / "docs/models.md").read_text("utf-8"), re.S)
    for text, layers in zip(texts, (48, 40), strict=True):
        (tmp_path / "mine.toml").write_text(text)
        assert load_model(tmp_path / "mine.toml").layers == layers


def test_the_catalogue_has_every_listed_gpu(shared):
    for row in rows(shared / "models/gpus.csv"):
        gpu = load_gpu(row["gpu"])
        assert gpu.bf16_flops_per_s == float(row["bf16_dense_tflops"]) * 1e12
        assert (gpu.fp4_flops_per_s or 0) == float(row["fp4_dense_tflops"] or 0) * 1e12
        assert gpu.memory_bytes_per_s == pytest.approx(float(row["mem_tb_s"]) * 1e12)


def test_catalogue_files_are_named_for_what_they_hold():
    assert [load_model(name).name for name in model_names()] == model_names()
    assert [load_gpu(name).name for name in gpu_names()] == gpu_names()
    assert load_gpu("RTX PRO 6000").name == "rtxpro6000"


def test_a_config_is_read_from_its_file_its_folder_or_nested(config):
    expected = replace(load_model("llama-3.1-8b"), name=config(LLAMA).parent.name)
    assert load_model(config(LLAMA)) == load_model(config(LLAMA).parent) == expected
    assert load_model(config({"model_type": "llava", "text_config": LLAMA})) == expected


def test_a_hub_name_is_fetched_where_the_hub_client_is_installed(config, monkeypatch):
    files = {("meta/llama", "config.json"): str(config(LLAMA))}
    hub = SimpleNamespace(hf_hub_download=lambda *wanted: files[wanted])
    monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
    assert load_model("meta/llama") == replace(load_model("llama-3.1-8b"), name="meta/llama")
    with pytest.raises(DataError, match="the hub gave no config"):
        load_model("meta/other")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(UsageError, match=r"pip install huggingface_hub.*'qwen3-8b'"):
        load_model("Qwen/Qwen3-8B")


def test_params_json_is_read_where_there_is_no_config_json(config, tmp_path, monkeypatch):
    model = load_config(tmp_path, MIXTRAL_PARAMS, "params.json")
    assert (model.name, model.moe_layers) == (tmp_path.name, 32)
    assert load_model(tmp_path / "params.json") == model
    files = {("mistral/mixtral", "params.json"): str(tmp_path / "params.json")}
    hub = SimpleNamespace(hf_hub_download=lambda *wanted: files[wanted])
    monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
    assert load_model("mistral/mixtral") == replace(model, name="mistral/mixtral")
    assert load_model(config(LLAMA).parent).moe_layers == 0


def test_windows_and_stretched_contexts_are_read(config):
    def window_layers(fields):
        return sum(n for kind, n in load_model(config(fields)).attention.items() if kind.window)

    assert window_layers(LLAMA | {"sliding_window": 4096}) == 32
    qwen = LLAMA | {"model_type": "qwen2", "sliding_window": 4096, "max_window_layers": 28}
    assert window_layers(qwen) == 0
    assert window_layers(qwen | {"use_sliding_window": True}) == 4
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 65536}
    assert load_model(config(LLAMA | {"rope_scaling": yarn})).max_context_tokens == 262144


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mamba2"}, "architecture 'mamba2'"),
        ({"layer_types": ["conv"] * 32}, "layers of type 'conv'"),
        ({"layer_types": ["full_attention"]}, "lists 1 layers, expected 32"),
        ({"hidden_size": None}, "'hidden_size'.*missing"),
        ({"vocab_size": "many"}, "'vocab_size'.*'many'"),
        ({"num_attention_heads": 0}, "at least 1"),
        ({"num_key_value_heads": 5}, "must divide"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 3}}, "'gptq'"),
        ({"quantization_config": {"quant_method": "compressed-tensors"}}, "unstated"),
    ],
)
def test_a_config_that_is_not_understood_is_refused_by_name(config, change, message):
    with pytest.raises(DataError, match=f"config.json.*{message}"):
        load_model(config(LLAMA | change))


@pytest.mark.parametrize("load", [load_model, load_gpu])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version = 3", "version 3.*Upgrade"),
        ("name = 'x'", "missing required field"),
        ("colour = 1", "unknown field 'colour'"),
        ("name = ", "TOML or JSON"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, load, text, message):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(DataError, match=f"mine.toml.*{message}"):
        load(tmp_path / "mine.toml")


def test_a_mistyped_name_suggests_the_nearest(cli):
    assert "Did you mean 'llama-3.1-70b'" in cli("models", "lama-3.1-70b").err
    outcome = cli("gpus", "h1000")
    assert outcome.status == 2
    assert "Did you mean 'h100'" in outcome.err


@pytest.mark.parametrize(
    ("command", "key", "load"), [("models", "model", load_model), ("gpus", "gpu", load_gpu)]
)
def test_listed_entries_are_files_that_load(cli, tmp_path, command, key, load):
    listing = cli(command).out
    for entry in json.loads(cli(command, "--json").out):
        (tmp_path / "entry.json").write_text(json.dumps(entry[key]))
        assert load(tmp_path / "entry.json") == load(entry["name"])
        assert entry["name"] in listing
