"""Writes a fixture for each case: python -m oracle FOLDER"""

import argparse
import json
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

from oracle.cases import CASES, requests_of
from oracle.driver import run
from oracle.records import Outcome, Request, Settings


def json_rows(rows: Iterable[object]) -> str:
    """A row a line, so that a diff shows which requests changed."""
    return "[\n" + ",\n".join(json.dumps(row, separators=(",", ":")) for row in rows) + "\n]"


def fixture(settings: Settings, requests: list[Request], outcome: Outcome) -> str:
    scalars = {"vllm": version("vllm"), **settings._asdict(), "preemptions": outcome.preemptions}
    fields = {name: json.dumps(value) for name, value in scalars.items()}
    fields["requests"] = json_rows(requests)
    fields["results"] = json_rows(
        (hit_tokens, round(ttft_ms, 4), round(e2e_ms, 4))
        for hit_tokens, ttft_ms, e2e_ms in outcome.results
    )
    return "{\n" + ",\n".join(f'"{name}": {text}' for name, text in fields.items()) + "\n}\n"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m oracle", description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for name, case in CASES.items():
        requests = requests_of(case)
        outcome = run(case.settings, requests)
        (folder / f"{name}.json").write_text(fixture(case.settings, requests, outcome))
        hit_tokens = sum(result.hit_tokens for result in outcome.results)
        print(f"{name:28}{hit_tokens:7,} hit tokens{outcome.preemptions:4} preemptions")


if __name__ == "__main__":
    main()
