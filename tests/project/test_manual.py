import re
import shlex
import shutil
from pathlib import Path

import pytest

from kvreplay.cli.app import COMMANDS

ROOT = Path(__file__).resolve().parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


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


def shows(shown, printed):
    """Whether `shown` is all of `printed`, however wrapped, but where a line is `...`."""
    parts = [" ".join(part.split()) for part in re.split(r"^\.\.\.$", shown, flags=re.MULTILINE)]
    return re.fullmatch(".*".join(map(re.escape, parts)), " ".join(printed.split())) is not None


def test_shown_output_may_be_wrapped_or_cut_but_not_changed():
    assert shows("a\nb\n...\nd\n", "a b c d")
    assert not shows("a\nb\nd\n", "a b c d")
    assert not shows("a\n...\nc\n", "a b c d")
    assert not shows("...\n9.5%\n", "a 9.6%")


@pytest.mark.parametrize(
    "transcript",
    [
        pytest.param(block, id=f"{page.name}-{number}")
        for page in PAGES
        for number, block in enumerate(blocks(page, "console"), 1)
    ],
)
@pytest.mark.usefixtures("in_a_clone")
def test_a_command_prints_what_the_manual_shows(transcript, cli):
    command, _, shown = transcript.replace("\\\n", "").partition("\n")
    prompt, program, *arguments = shlex.split(command)
    assert (prompt, program) == ("$", "kvreplay")
    outcome = cli(*arguments)
    assert outcome.status == 0, outcome.err
    assert shows(shown, outcome.out), outcome.out


@pytest.mark.usefixtures("in_a_clone")
def test_the_researchers_guide_prints_what_it_shows(capsys):
    page = ROOT / "docs" / "guide-research.md"
    exec("\n".join(blocks(page, "python")), {"__name__": "example"})
    assert capsys.readouterr().out == "".join(blocks(page, "text"))
    assert Path("reports/affinity/table.csv").is_file()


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
