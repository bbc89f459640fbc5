"""A file's number style and day-month order are settled once, from any row that shows them."""

import re

import pytest

from kvreplay.errors import DataError
from kvreplay.tables.dates import date_ns
from traces.helpers import arrivals_s, row


def table(delimiter, *rows):
    header = ("arrived_at", "num_prefill_tokens", "num_decode_tokens")
    return "".join(delimiter.join(f'"{cell}"' for cell in one) + "\n" for one in (header, *rows))


@pytest.mark.parametrize(
    ("delimiter", "last", "time", "tokens"),
    [
        (";", ("2.500", "1.100"), 2500, 1100),
        (";", ("2,500", "1.100"), 2.5, 1100),
        (",", ("2,500", "1,100"), 2500, 1100),
        (",", ("2.500", "1,100"), 2.5, 1100),
        (",", ("2.500", "1.1e3"), 2.5, 1100),
        (",", ("2.500", "1100"), 2.5, 1100),
        ("\t", ("2.500", "1.000.000"), 2500, 10**6),
        (";", ("2.500", "1.100,0"), 2500, 1100),
    ],
)
def test_times_and_lengths_get_one_reading(read, delimiter, last, time, tokens):
    trace = read(table(delimiter, (0, 5, 1), (*last, 1)))
    assert (trace.duration_s, trace.input_tokens[-1], trace.warnings) == (time, tokens, ())


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(("decimal", "thousands"), [".,", ",."])
def test_the_last_row_of_a_long_file_settles_the_first(read, delimiter, decimal, thousands):
    rows = [(0, 5, 1)] + [(f"2{thousands}500", f"4{thousands}000", 1)] * 15_000
    trace = read(table(delimiter, *rows, (f"2600{decimal}5", 7, 1)))
    assert arrivals_s(trace)[1::15_000] == [2500, 2600.5]
    assert trace.input_tokens[1] == 4000


def test_a_style_that_no_row_shows_is_told(read):
    trace = read(table(";", (0, 5, 1), ("2.500", 5, 1)))
    assert trace.duration_s == 2.5
    assert "no row shows whether '2.500' (line 3) has decimals or thousands" in trace.warnings[0]
    for delimiter, cells in ((";", (1, "4,808")), (";", (1, "4.000")), (",", ("1,500", 4))):
        with pytest.raises(DataError, match=r"line 2: .*no row shows"):
            read(table(delimiter, (*cells, 1)))


@pytest.mark.parametrize("delimiter", ",;")
def test_a_length_with_decimals_is_not_taken_for_thousands(read, delimiter):
    with pytest.raises(DataError, match=r"'600\.125'(; expected a whole| .* in two ways)"):
        read(table(delimiter, ("0.5", "600.125", 1)))


def test_two_styles_are_refused_only_where_it_matters(read):
    rows = [(0, 5, 1), ("0.5", 5, 1), ("0,75", 5, 1)]
    assert arrivals_s(read(table(";", *rows))) == [0, 0.5, 0.75]
    message = "'2.500' (line 5) can be read in two ways: '0.5' (line 3) implies a decimal point"
    with pytest.raises(DataError, match=re.escape(message)):
        read(table(";", *rows, ("2.500", 5, 1)), skip_bad=True)


@pytest.mark.parametrize(
    "dates",
    [
        ("5/31/2024 23:59:58", "6/1/2024 0:00:02"),
        ("31/05/2024 23:59:58", "01/06/2024 00:00:02"),
        ("6/12/2024 11:59:58 PM", "6/13/2024 12:00:02 AM"),
        ("12-6-2024 23:59:58", "13-6-2024 0:00:02"),
    ],
)
def test_any_row_settles_the_order_of_day_and_month(read, dates):
    assert read(table(",", *[(dates[0], 5, 1)] * 12_000, (dates[1], 5, 1))).duration_s == 4
    assert read([row(600, [1, 2], date) for date in dates]).duration_s == 4


def test_an_order_that_no_row_shows_or_that_changes_is_refused(read):
    rows = [("6/6/2024", 5, 1), ("6/7/2024", 5, 1)]
    with pytest.raises(DataError, match=r"line 3: .*no row shows whether day or month comes first"):
        read(table(",", *rows))
    with pytest.raises(DataError, match="can be read in two ways"):
        read(table(",", *rows, ("6/13/2024", 5, 1), ("14/6/2024", 5, 1)))


@pytest.mark.parametrize(
    "date",
    [
        "1970-01-02T00:00:00.1234567",
        "1970-01-02t01:00:00,123456700999+01:00",
        "19700101T230000.1234567-0100",
        "2 Jan 1970 00:00:00.1234567 GMT",
    ],
)
def test_dates_keep_their_nanoseconds(date):
    assert date_ns(date) == 86400 * 10**9 + 123_456_700


@pytest.mark.parametrize("date", ["2024-05-10+02:00", "2024-05-10T25:00:00", "2024-13-01"])
def test_what_only_looks_like_a_date_is_refused(date):
    with pytest.raises(ValueError, match="a date such as"):
        date_ns(date)
