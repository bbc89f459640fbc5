from functools import partial

import pytest

from kvreplay.config.units import BARE_STEP, parse_bandwidth, parse_seconds, parse_size
from kvreplay.errors import DataError, UsageError
from kvreplay.files.outputs import whole_file, write_whole

seconds = partial(parse_seconds, bare=BARE_STEP)


@pytest.mark.parametrize(
    ("text", "blocks"),
    [("64GB", 1271), ("64GiB", 1365), ("0.064 TB", 1271), ("3Mtok", 5859), ("10000BLOCKS", 10_000)],
)
def test_a_size_is_rounded_down_to_whole_blocks(text, blocks):
    assert parse_size(text, "--cache").blocks(512, 98_304) == blocks


def test_durations_and_bandwidths():
    assert [seconds(text, "") for text in ("50ms", "2S", "5min", 0.5)] == [0.05, 2, 300, 0.5]
    assert parse_bandwidth("50GB/s", "") == parse_bandwidth("400Gbps", "") == 50e9


def test_a_capital_b_is_bytes_and_a_small_one_is_bits():
    rates = {"25GBps": 25e9, "25GB/s": 25e9, "25GB/S": 25e9, "100Gb/s": 12.5e9, "100Gbps": 12.5e9}
    rates |= {"100gbit/s": 12.5e9, "100GBit/s": 12.5e9, "8Gib/s": 2**30, "1E3kB/s": 1e6}
    assert {text: parse_bandwidth(text, "") for text in rates} == rates
    sizes = {"64GB": 64e9, "64Gb": 8e9, "64gbit": 8e9, "1GIB": 2**30, "5B": 5, "2kB": 2000}
    assert {text: parse_size(text, "").amount for text in sizes} == sizes


@pytest.mark.parametrize(
    ("parse", "text", "spellings"),
    [
        (parse_bandwidth, "100gb/s", "100GB/s or 100Gbit/s"),
        (parse_bandwidth, "100gbps", "100GB/s or 100Gbit/s"),
        (parse_bandwidth, "100GBPS", "100GB/s or 100Gbit/s"),
        (parse_size, "64gb", "64GB or 64Gbit"),
        (parse_size, "64gib", "64GiB or 64Gibit"),
    ],
)
def test_a_unit_whose_case_says_nothing_is_refused(parse, text, spellings):
    with pytest.raises(UsageError, match=f"could be bytes or bits; write {spellings}$"):
        parse(text, "--flag")
    as_bytes, as_bits = (parse(each, "") for each in spellings.split(" or "))
    assert getattr(as_bytes, "amount", as_bytes) == 8 * getattr(as_bits, "amount", as_bits)


@pytest.mark.parametrize("parse", [parse_size, parse_bandwidth, seconds])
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
