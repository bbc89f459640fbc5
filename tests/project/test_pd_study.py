"""The tables of docs/pd-study.md are what examples/pd_study.py prints."""

import runpy
from types import SimpleNamespace

import pytest


@pytest.fixture(scope="module")
def study(root):
    return SimpleNamespace(**runpy.run_path(str(root / "examples" / "pd_study.py")))


@pytest.fixture(scope="module")
def traces(study, shared):
    return study.read_traces(shared / "traces")


@pytest.fixture(scope="module")
def page(root):
    return (root / "docs" / "pd-study.md").read_text("utf-8")


def test_the_memory_bound_shares_are_as_published(study, traces, page):
    assert "\n".join(study.bound_rows(*traces)) in page


@pytest.mark.parametrize("cluster", range(3))
def test_each_clusters_tables_are_as_published(study, traces, page, cluster):
    mooncake, weka = traces
    (model, gpu), speedup = list(study.MOONCAKE_SPEEDUPS.items())[cluster]
    assert "\n".join(study.layout_rows(mooncake, model, gpu, {"speedup": speedup})) in page
    users = {"sessions": study.WEKA_USERS[model, gpu]}
    assert "\n".join(study.layout_rows(weka, model, gpu, users)) in page
