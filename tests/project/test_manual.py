import re
import shlex
import shutil
from pathlib import Path

import pytest

from kvreplay.cli.app import COMMANDS

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE
    )


@pytest.fixture
def in_a_clone(tmp_path, monkeypatch):
    for folder in ("traces", "examples", "reports"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.parametrize("page", ["README.md", "docs/library.md", "docs/plugins.md"])
@pytest.mark.usefixtures("in_a_clone")
def test_the_python_examples_run(page, capsys):
    exec("\n".join(blocks(ROOT / page, "python")), {"__name__": "example"})
    assert capsys.readouterr().out


@pytest.mark.parametrize(
    "page", ["README.md", "docs/plugins.md", "docs/caches.md", "docs/simulator.md"]
)
@pytest.mark.usefixtures("in_a_clone")
def test_the_command_examples_run(page, cli):
    lines = "".join(blocks(ROOT / page, "sh")).splitlines()
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith("kvreplay ")]
    assert commands
    for command in commands:
        outcome = cli(*command[1:])
        assert outcome.status == 0, (command, outcome.err)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_an_example_and_is_in_the_manual(command, cli):
    outcome = cli(command, "--help")
    assert outcome.status == 0
    assert re.search(rf"Examples?:\s+kvreplay {command}", outcome.out)
    assert f"kvreplay {command}" in (ROOT / "docs" / "commands.md").read_text("utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
