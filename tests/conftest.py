import gc
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, settings

import kvreplay
from kvreplay.cli.app import main

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

ROOT = Path(__file__).resolve().parents[1]


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(scope="session", autouse=True)
def own_settings(tmp_path_factory):
    """`convert` and `record` keep keys among the user's settings."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("settings")))
        yield


@pytest.fixture(scope="session")
def root():
    """The checkout."""
    return ROOT


@pytest.fixture(scope="session")
def shared():
    """The folder of real traces, model configs and measurements beside the checkout."""
    folder = ROOT.parent / "shared"
    if not (folder / "traces").is_dir():
        pytest.skip("needs the public data in ../shared, which is absent")
    return folder


@pytest.fixture
def cli(capsys):
    """Runs `kvreplay ARGUMENTS...` in this process."""

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Outcome(stop.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def demo_path(root):
    return root / "traces" / "w600.jsonl"


@pytest.fixture(scope="session")
def demo(demo_path):
    return kvreplay.read_trace(demo_path)


def pytest_collection_finish():
    """Or each full garbage collection would walk every module and test again."""
    gc.freeze()
    gc.set_threshold(20_000)
