import pytest

from kvreplay.config.units import parse_bandwidth, parse_seconds, parse_size
from kvreplay.errors import DataError, UsageError
from kvreplay.files.outputs import whole_file, write_whole


@pytest.mark.parametrize(
    ("text", "blocks"),
    [("64GB", 1271), ("64gib", 1365), ("0.064 TB", 1271), ("3Mtok", 5859), ("10000BLOCKS", 10_000)],
)
def test_a_size_is_rounded_down_to_whole_blocks(text, blocks):
    assert parse_size(text, "--cache").blocks(512, 98_304) == blocks


def test_durations_and_bandwidths():
    assert [parse_seconds(text, "") for text in ("50ms", "2S", "5min", 1.5)] == [0.05, 2, 300, 1.5]
    assert parse_bandwidth("50GB/s", "") == parse_bandwidth("400Gbps", "") == 50e9


@pytest.mark.parametrize("parse", [parse_size, parse_bandwidth, parse_seconds])
@pytest.mark.parametrize(
    "text", ["", "GB", "-1GB", "-1s", "1,5GB", "nan", "inf s", "1e999GB", "2 x"]
)
def test_a_malformed_quantity_names_its_flag(parse, text):
    with pytest.raises(UsageError, match="--flag: expected"):
        parse(text, "--flag")


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path):
    def interrupted():
        with whole_file(tmp_path / "out") as temporary:
            temporary.write_text("half")
            raise KeyboardInterrupt

    write_whole(tmp_path / "out", "old")
    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("out", "old")]


def test_a_place_that_cannot_be_written_is_named(tmp_path):
    write_whole(tmp_path / "file", "")
    with pytest.raises(DataError, match="below: cannot write"):
        write_whole(tmp_path / "file" / "below", "")
