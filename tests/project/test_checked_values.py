"""Names and values, from flags and from files."""

import pytest

import kvreplay
from kvreplay.cost.catalogue.lookup import load_gpu, load_model
from kvreplay.errors import DataError

GPU = "name = 'mine'\nbf16_flops_per_s = 989e12\nmemory_bytes_per_s = 3.35e12\n"
MODEL = "name = 'm'\nlayers = 2\nhidden_size = 64\nheads = 4\nkv_heads = 2\nhead_dim = 16\n"
MODEL += "ffn_width = 8\nvocab_size = 100\nmax_context_tokens = 4096\n"


@pytest.fixture
def saved(tmp_path):
    def write(text):
        (tmp_path / "mine.toml").write_text(text)
        return tmp_path / "mine.toml"

    return write


@pytest.fixture
def replay(cli, root):
    return lambda *words: cli("run", root / "traces/w600.jsonl", "--layout", "none", *words)


def test_case_never_matters_and_a_whole_number_may_have_an_exponent(saved, root):
    gpu = load_gpu(saved(GPU + "Memory_Bytes = 80e9\nfamily = 'Hopper'"))
    assert (gpu.memory_bytes, gpu.family) == (80_000_000_000, "hopper")
    assert load_model(saved(MODEL + "dtype = 'FP8'")).dtype == "fp8"
    grid = f"traces = ['{root}/traces/w600.jsonl']\n[Options]\nLayout = 'None'\n"
    sweep = kvreplay.sweep(saved(grid + "[grid]\nmax_seqs = [1e2]"), workers=1).summary
    assert (sweep.failed, repr(sweep.grid)) == (0, "{'max_seqs': [100]}")


@pytest.mark.parametrize(
    ("load", "text", "message"),
    [
        (load_gpu, GPU + "memory_bytes = 8\nfamily = 'hoper'", "'hoper'. Did you mean 'hopper'"),
        (
            load_gpu,
            GPU + "memory_bytes = 1.5",
            "memory_bytes: expected a whole number above 0, got",
        ),
        (load_gpu, GPU + "memory_byte = 8", "field 'memory_byte'. Did you mean 'memory_bytes'"),
        (load_gpu, GPU, "missing required field 'memory_bytes'"),
        (load_model, MODEL + "dtype = 'bf61'", "dtype: unknown value 'bf61'. Did you mean 'bf16'"),
        (
            load_model,
            MODEL + "[window]\nlayers = 0",
            "window.layers: expected a whole number from 1",
        ),
        (load_model, MODEL + "window = 5", "window: expected a table of fields, got 5"),
    ],
)
def test_a_files_fault_is_named_in_plain_words(saved, load, text, message):
    with pytest.raises(DataError, match=f"mine.toml: .*{message}") as caught:
        load(saved(text))
    assert "$" not in str(caught.value)


def test_a_family_like_no_known_one_is_warned_of(saved, replay):
    outcome = replay("--gpu", saved(GPU + "memory_bytes = 200e9\nfamily = 'rubin'"))
    assert "the mean of all GPUs, as its family 'rubin' is none of ampere" in outcome.err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("curve t --target 90", "--target: expected a finite number above 0 up to 1, got '90'"),
        ("run t --gpus eight", "--gpus: expected a whole number from 1 up to 65,536, got 'eight'"),
        ("run t --speedup nan", "--speedup: expected a finite number"),
    ],
)
def test_a_flags_fault_is_named_in_plain_words(cli, words, message):
    outcome = cli(*words.split())
    assert (outcome.status, outcome.err.startswith(f"error: {message}")) == (2, True)


def test_a_flag_takes_an_exponent(replay):
    assert '"max_seqs": 2000,' in replay("--max-seqs", "2e3", "--json").out


@pytest.mark.parametrize("again", ["--tp", "--tensor-parallel-size"])
def test_an_option_that_is_given_twice_is_warned_of_unless_it_repeats(replay, again):
    outcome = replay("--tp", "2", again, "4", "--cache", "lru", "--cache", "fifo")
    assert outcome.err == "warning: --tp is given 2 times, and only the last counts, 4\n"
