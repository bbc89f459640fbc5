"""Writes a fixture for each of an engine's cases, in FOLDER/ENGINE."""

import argparse
import json
import multiprocessing
from collections.abc import Iterable
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from oracle.cases import CASES, requests_of
from oracle.records import Request, Result, Settings


def json_rows(rows: Iterable[object]) -> str:
    """A row a line, so that a diff shows which requests changed."""
    return "[\n" + ",\n".join(json.dumps(row, separators=(",", ":")) for row in rows) + "\n]"


def runs(ids: list[int]) -> list[list[int]]:
    """The first and the count of each run of consecutive ids."""
    found: list[list[int]] = []
    for id_ in ids:
        if found and sum(found[-1]) == id_:
            found[-1][1] += 1
        else:
            found.append([id_, 1])
    return found


def fixture(
    release: str, settings: Settings, requests: list[Request], results: list[Result]
) -> str:
    scalars = {"release": release, **settings._asdict()}
    if settings.stages == 1:
        del scalars["stages"], scalars["least_chunk_tokens"]
    fields = {name: json.dumps(value) for name, value in scalars.items()}
    fields["requests"] = json_rows(each._replace(ids=runs(each.ids)) for each in requests)
    fields["results"] = json_rows([round(value, 4) for value in each] for each in results)
    return "{\n" + ",\n".join(f'"{name}": {text}' for name, text in fields.items()) + "\n}\n"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m oracle", description=__doc__)
    parser.add_argument("engine", choices=CASES)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    engine, folder = arguments.engine, arguments.folder / arguments.engine
    run = import_module(f"oracle.{engine}.driver").run
    folder.mkdir(parents=True, exist_ok=True)
    # SGLang's settings are global, so each case has a process. A fork need not import it again.
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as processes:
        for name, case in CASES[engine].items():
            requests = requests_of(case)
            results = processes.apply(run, (case.settings, requests))
            text = fixture(version(engine), case.settings, requests, results)
            (folder / f"{name}.json").write_text(text)
            hit_tokens, _, _, preemptions = map(sum, zip(*results, strict=True))
            print(f"{engine:8}{name:32}{hit_tokens:7,} hit tokens{preemptions:4} preemptions")


if __name__ == "__main__":
    main()
