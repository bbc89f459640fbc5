import json
import shutil
import sys

import msgspec
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import kvreplay
from kvreplay.cost.calibration import calibrated
from kvreplay.cost.catalogue.lookup import DATA, gpu_names, load_gpu, load_model, model_names
from kvreplay.search.sweep import store, sweep as sweep_module
from kvreplay.search.sweep.file import read_sweep_file
from kvreplay.search.sweep.grid import grid_of
from planning.small_traces import LLAMA, chat_file, chat_rows, write_rows
from sweeps.sweep_files import write_sweep


def sweep(file, resume=None):
    return kvreplay.sweep(file, resume, workers=1)


def test_each_row_is_what_run_gives(tmp_path):
    traces = [chat_file(tmp_path, seed).name for seed in (0, 1)]
    grid = {"layout": ["none", ["colocated", "pd"]], "growth": [1, 1.5], "spread_ties": [True]}
    table = sweep(write_sweep(tmp_path, grid, traces, seed=4, router="random")).table
    assert table.columns[:6] == [
        "point",
        "trace",
        "layout_option",
        "growth",
        "spread_ties",
        "layout",
    ]
    assert table["point"].to_list() == [0, 1, 2, 2, 3, 3, 4, 5, 6, 6, 7, 7]
    for row in table.iter_rows(named=True):
        options = {"layout": row["layout_option"].split(), "growth": row["growth"], "seed": 4}
        run = kvreplay.run(
            tmp_path / row["trace"], **LLAMA, **options, gpus=2, router="random", spread_ties=True
        ).summary
        assert row["cache_hit_rate"] == run.caches[0].hit_rate
        assert row["requests"] == run.trace.requests
        assert (row["layout"] is None) == (not run.serving)
        for layout in (each for each in run.serving if each.layout == row["layout"]):
            assert row["ttft_p99_ms"] == layout.ttft_ms.p99
            assert row["e2e_mean_ms"] == layout.e2e_ms.mean
            assert row["slo_attainment"] == layout.slo_attainment
            assert row["best"] == (run.verdict.layout == layout.layout)


def test_every_model_and_gpu_is_the_same_once_sent(tmp_path):
    for load, names in ((load_model, model_names()), (load_gpu, gpu_names())):
        for name in names:
            (tmp_path / "sent.json").write_bytes(msgspec.json.encode(load(name)))
            assert load(tmp_path / "sent.json") == load(name)


def test_each_trace_is_parsed_once(tmp_path, monkeypatch):
    read, load = [], sweep_module.load_trace
    monkeypatch.setattr(sweep_module, "load_trace", lambda *a: read.append(a[0]) or load(*a))
    names = [chat_file(tmp_path, seed).name for seed in (0, 1)]
    sweep(write_sweep(tmp_path, {"speedup": [1, 2], "tp": [1, 2]}, [names[0], names, "chat*"]))
    assert [len(paths) for paths in read] == [1, 2, 1]


def test_a_failed_point_is_recorded_and_the_rest_go_on(cli, tmp_path):
    (tmp_path / "=bad.jsonl").write_text("{not json\n")
    grid = {"tp": [1, 2], "ep": [1, 2], "model": ["qwen3-30b-a3b", "deepseek-v3"]}
    file = write_sweep(tmp_path, grid, ["=bad.jsonl", chat_file(tmp_path).name])
    result = cli("sweep", file, "--workers", 1, "--out", tmp_path / "out", "--json")
    table = pl.read_parquet(tmp_path / "out" / "table.parquet")
    errors = dict(table.select("point", "error").iter_rows())
    assert result.status == 0
    assert [point for point, error in errors.items() if error is None] == [8, 12, 14]
    assert "=bad.jsonl" in errors[0]
    assert "weights of deepseek-v3" in errors[9]
    assert "--ep 2 does not divide --tp 1" in errors[10]
    assert "points failed" in result.err
    assert json.loads(result.out) == json.loads((tmp_path / "out" / "summary.json").read_text())
    csv = pl.read_csv(tmp_path / "out" / "table.csv", schema=table.schema)
    assert csv["trace"][0] == "'=bad.jsonl"
    assert_frame_equal(csv.drop("trace", "error"), table.drop("trace", "error"), check_exact=True)


def test_it_is_an_error_if_every_point_fails(cli, tmp_path):
    result = cli("sweep", write_sweep(tmp_path, {}, model="deepseek-v3"), "--workers", 1)
    assert result.status == 1
    assert "every point failed" in result.err


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("version = 2\n[grid]\nnew = [1]", "Upgrade kvreplay"),
        ("[grid]\nspeed-up = [1]", "Did you mean 'speedup'"),
        ("[gird]", "'gird'. Did you mean 'grid'"),
        ("[grid]\ngpus = 8", "grid.gpus: expected a list"),
        ("[grid]\ngpus = []", "grid.gpus: expected a list with something in it"),
        ("[grid]\ngpus = [2, 0]", "grid.gpus[1]: expected a whole number from 1"),
        ("[grid]\ngpus = [2, 2]", "lists 2 twice"),
        ("[grid]\nspeedup = [1, inf]", "grid.speedup[1]: expected a finite number"),
        ("[grid]\nrouter = ['sticky', 'stikcy']", "router = 'stikcy'"),
        ("[grid]\nmodel = ['qwen3-8b', 'absent.toml']", "cannot read the model file"),
        ("[options]\nslo_ttft = 'soon'", "expected a duration"),
        ("[options]\ncache = ['lru', 'fifo']", "under [grid]"),
        ("[options]\ntp = 1\n[grid]\ntp = [2]", "in both"),
        (f"[grid]\nseed = {[*range(400)]}\ngpus = {[*range(1, 400)]}", "159,600 points"),
        ("[options", "TOML"),
    ],
)
def test_a_bad_file_is_refused_before_anything_runs(cli, tmp_path, text, words):
    file = tmp_path / "sweep.toml"
    file.write_text(f"traces = ['{chat_file(tmp_path).name}']\n{text}")
    result = cli("sweep", file, "--out", tmp_path / "out")
    assert result.status == 1
    assert "sweep.toml" in result.err
    assert words in result.err
    assert not (tmp_path / "out").exists()


def test_a_missing_trace_is_refused_before_anything_runs(tmp_path):
    with pytest.raises(kvreplay.DataError, match=r"absent\.jsonl: no such file"):
        sweep(write_sweep(tmp_path, {}, [chat_file(tmp_path).name, "absent.jsonl"]))


def test_a_wider_grid_in_another_folder_reuses_the_points_it_shares(tmp_path):
    (old := tmp_path / "old").mkdir()
    sweep(write_sweep(old, {"speedup": [2, 3]}), old)
    new = shutil.move(old, tmp_path / "new [1]")
    file = write_sweep(new, {"speedup": [1, 2.0, 3], "tp": [1]})
    assert sweep(file, new).reused == 0
    file = write_sweep(new, {"speedup": [1, 2.0, 3]}, ["chat*.jsonl"])
    resumed = sweep(file, new)
    assert resumed.reused == 2
    assert_frame_equal(resumed.table, sweep(file).table, check_exact=True)


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


@pytest.mark.parametrize(
    "changed", ["trace", "model", "gpu", "profile", "plug-in", "helper", "version"]
)
def test_a_point_runs_again_when_anything_it_depends_on_changes(here, monkeypatch, changed):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    shutil.copy(DATA / "models" / "llama-3.1-8b.toml", "model.toml")
    (here / "gpu.json").write_bytes(msgspec.json.encode(load_gpu("h100")))
    (here / "mine_helper.py").write_text("def first():\n    return 0\n")
    (here / "mine.py").write_text(
        "import kvreplay\nfrom mine_helper import first\n"
        "class First(kvreplay.Router):\n    def route(self, request, replicas):\n"
        "        return first() * 1\n"
    )
    (here / "profile.json").write_bytes(msgspec.json.encode(calibrated(load_gpu("h100"))))
    files = {"model": "model.toml", "gpu": "gpu.json", "cost": "profile.json"}
    file = write_sweep(here, {}, router="mine.First", **files)
    assert [sweep(file, "out").reused for _ in range(2)] == [0, 1]
    {
        "trace": lambda: write_rows(here / "chat0.jsonl", chat_rows(1)),
        "model": lambda: edit(here / "model.toml", "layers = 32", "layers = 30"),
        "gpu": lambda: edit(here / "gpu.json", '"gpus_per_node":8', '"gpus_per_node":4'),
        "profile": lambda: edit(here / "profile.json", '"gpu":"h100"', '"gpu":"h200"'),
        "plug-in": lambda: edit(here / "mine.py", "* 1", "* 0"),
        "helper": lambda: edit(here / "mine_helper.py", "0", "1"),
        "version": lambda: monkeypatch.setattr(store, "VERSION", "99"),
    }[changed]()
    if changed in ("plug-in", "helper"):
        with pytest.raises(kvreplay.DataError, match="has changed since it was imported"):
            sweep(file, "out")
        del sys.modules["mine"], sys.modules["mine_helper"]
    assert sweep(file, "out").reused == 0


def test_a_plug_in_edited_during_a_sweep_does_not_lend_its_name_to_the_old_code(here, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (here / "edited.py").write_text(
        "import pathlib, kvreplay\nclass Router(kvreplay.Router):\n"
        "    def route(self, request, replicas):\n"
        "        file = pathlib.Path(__file__)\n"
        "        file.write_text(file.read_text().replace('+ ' + '0', '+ 1'))\n"
        "        return + 0\n"
    )
    file = write_sweep(here, {"speedup": [1, 2]}, router="edited.Router")
    assert sweep(file, "out").summary.failed == 0
    del sys.modules["edited"]
    assert sweep(file, "out").reused == 0


@pytest.mark.parametrize("name", ["table.csv", "table.parquet"])
def test_a_trace_with_the_tables_name_is_not_replaced(cli, tmp_path, name):
    trace = pl.DataFrame(chat_rows(0)).drop("hash_ids")
    (trace.write_csv if name.endswith("csv") else trace.write_parquet)(tmp_path / name)
    file, before = write_sweep(tmp_path, {}, [name]), (tmp_path / name).read_bytes()
    result = cli("sweep", file, "--out", tmp_path, "--workers", 1)
    assert (result.status, (tmp_path / name).read_bytes()) == (2, before)
    assert name in result.err


def test_a_damaged_point_runs_again(tmp_path):
    file = write_sweep(tmp_path, {"speedup": [1, 2]})
    whole = sweep(file, tmp_path)
    next((tmp_path / "points").iterdir()).write_bytes(b'{"schema_ver')
    mended = sweep(file, tmp_path)
    assert (mended.reused, mended.to_dict()) == (1, whole.to_dict())


def test_the_example_table_has_the_example_files_points(root):
    grid = grid_of(read_sweep_file(root / "reports" / "example.toml"), kvreplay.Result)
    table = pl.read_csv(root / "reports" / "example" / "table.csv")
    points = table.unique("point", maintain_order=True).select(*grid.axes)
    assert points.to_dicts() == [setup.values for setup in grid.setups]
