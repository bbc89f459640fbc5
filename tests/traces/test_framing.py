"""Rows in a logger's or a container runtime's log."""

import json

import pytest

from kvreplay.errors import DataError
from traces.helpers import contents
from traces.samples import MOONCAKE, SECRET, chat

ROWS = [json.dumps(each) for each in MOONCAKE]
DATE = "2026-06-15T15:06:00.123456789Z"


def docker(text, stream="stdout"):
    return json.dumps({"log": text, "stream": stream, "time": DATE})


FRAMES = {
    "kubectl": lambda row: f"{DATE} {row}",
    "kubectl with a pod": lambda row: f"[pod/gateway-7d/app] {DATE} {row}",
    "compose": lambda row: f"\x1b[36mweb-1  | \x1b[0m{row}",
    "logging": lambda row: f"2026-06-15 15:06:00,123 INFO trace.py:12: {row}\r",
    "syslog": lambda row: f"Jun 15 15:06:00 host app[71]: {row}",
    "vllm": lambda row: f"(APIServer pid=1) INFO 06-15 15:06:00 [trace.py:9] {row}",
    "cri": lambda row: f"{DATE} stdout F {row}",
    "cri in pieces": lambda row: (
        f"{DATE} stdout P {row[:14]}\n{DATE} stderr F \n{DATE} stdout F {row[14:]}"
    ),
    "docker": lambda row: docker(row + "\n"),
    "docker in pieces": lambda row: "\n".join(
        [docker(row[:14]), docker("\n", "stderr"), docker(f"{row[14:]}\n")]
    ),
    "docker around a logger": lambda row: docker(f"[2026-06-15 15:06:00] {row}\n"),
}


@pytest.mark.parametrize("name", FRAMES)
def test_a_prefix_or_a_wrapper_is_no_part_of_its_row(read, name):
    framed = [FRAMES[name](row) for row in ROWS]
    trace = read("\n".join(framed))
    assert (contents(trace), trace.warnings) == (contents(read(MOONCAKE)), ())
    among_others = read("\n".join([FRAMES[name]("Server started on port 8000"), *framed]))
    assert contents(among_others) == contents(trace)
    assert among_others.warnings[0].startswith("skipped 1 line of ")


def test_a_bad_row_is_named_by_its_line(read):
    lines = [FRAMES["cri in pieces"](row) for row in (ROWS[0], ROWS[1][:-9])]
    with pytest.raises(DataError, match="line 6: the JSON is cut off"):
        read("\n".join(lines))
    with pytest.raises(DataError, match="line 4: the log ends within a line"):
        read(f"{lines[0]}\n{DATE} stdout P {ROWS[1]}")


def test_a_table_with_json_in_a_cell_is_still_a_table(read):
    text = f"id\toutput_length\tbody\n7\t3\t{json.dumps({'messages': chat(SECRET)})}\n"
    assert read(text, format="openai").output_tokens.tolist() == [3]
