"""A column that is not read stops the read only where it could change a figure."""

import pytest

from kvreplay.errors import DataError
from traces.helpers import ceiling_tokens, contents, lines, row, totals, unknown
from traces.samples import at, parquet


def table(**columns):
    rows = [{"timestamp": at(n), "input_tokens": 100 + n, "output_tokens": 5} for n in range(3)]
    return [one | {name: v[n] for name, v in columns.items()} for n, one in enumerate(rows)]


@pytest.mark.parametrize("container", [lines, parquet])
@pytest.mark.parametrize(
    ("name", "values", "advice"),
    [
        ("prefix_len", [800] * 3, "--column prefix_length=prefix_len"),
        ("systemPromptTokens", [0, 9, 0], "--column prefix_length=systemPromptTokens"),
        ("tokens_read_from_cache", [0, 90, 90], "--column cache_read_tokens="),
        ("cache_writes", [90, 0, 0], "--column cache_write_tokens="),
        ("thinking_tokens", [70, 80, 90], "--column thought_tokens="),
        ("block_hashes", [[1, 2]] * 3, "--column hash_ids="),
        ("prefix_id", ["a", "b", "a"], "--column prefix_group="),
        ("num_choices", [1, 8, 1], "number of requests. If it changes nothing"),
    ],
)
def test_a_column_that_could_change_a_figure_is_named(read, container, name, values, advice):
    content = container(table(**{name: values}))
    with pytest.raises(DataError, match=f"'{name}' is not read.*{advice}.*--format usage"):
        read(content)
    assert totals(read(content, format="usage")) == (3, 303, 15, 2)


def test_an_ordinary_extra_column_is_harmless(read):
    extra = {"max_tokens": [900] * 3, "thinking_budget_tokens": [64] * 3, "n": [0, 1, 2]}
    extra |= {"cache_read_cost": [1, 2, 3], "prefix_len": [0] * 3, "num_choices": [1] * 3}
    extra |= {"exploration": "abc", "prompt_hash": "abc", "context_length": [8192] * 3}
    extra |= {"status": [200] * 3, "queue_wait_ms": [3, 4, 5], "output_tokens_per_s": [50] * 3}
    trace = read(table(**extra))
    assert (contents(trace), trace.warnings) == (contents(read(table())), ())


def test_ids_confirm_a_length_whatever_stands_beside_it(read):
    assert totals(read([row(1100, [0, 1, 2], prefix_len=512, system_tokens=40)]))[1] == 1100


def test_named_prefixes_are_added_and_shared_within_a_group(read):
    rows = table(shared=[800, 640, 960], group=["a", "b", "a"])
    trace = read(rows, column={"prefix_length": "shared", "prefix_group": "group"})
    assert (trace.input_tokens.tolist(), ceiling_tokens(trace)) == ([900, 741, 1062], 800)


def test_an_adapter_or_a_wait_under_another_name_is_refused(read):
    with pytest.raises(DataError, match="--column lora=customer_lora"):
        read([row(1100, [0, 1, 2], customer_lora=name) for name in "ab"])
    turns = [row(1100, [0, 1, 2], session_id=1), row(1600, [0, 1, 3, 4], None, session_id=1)]
    turns[1] |= {"delay": 5, "tool_wait": 9000}
    with pytest.raises(DataError, match="'tool_wait' is not read, and could change the times"):
        read(turns)


def test_text_is_not_estimated_beside_a_count_that_is_not_read(read):
    with pytest.raises(DataError, match="'llm_usage' is not read"):
        read([{"input": "a question", "output": "yes", "llm_usage": {"in": 900}}])


def test_a_providers_names_do_not_say_what_a_time_counts(read):
    rows = [{"timestamp": time, "input_tokens": 9, "output_tokens": 1} for time in (0, 250)]
    assert (read(rows).format, unknown(read(rows))) == ("usage", ["time_unit_unknown"])
    assert unknown(read(rows, time_unit="s")) == []


@pytest.mark.parametrize("container", [lines, parquet])
def test_a_count_inside_an_object_is_found_too(read, container):
    content = container(table(metadata=[{"team": "a", "cache": {"read": 900}}] * 3))
    with pytest.raises(DataError, match=r"--column cache_read_tokens=metadata\.cache\.read"):
        read(content)
    assert totals(read(content, column="cache_read_tokens=metadata.cache.read"))[1] == 3003


def test_columns_can_be_added_or_joined(read):
    text = "date,time,input_tokens,output_tokens,cache_write_5m,cache_write_1h\n"
    text += "2026-06-01,23:59:58,5,1,100,\n2026-06-02,00:00:03,5,1,20,3000\n"
    with pytest.raises(DataError, match="'cache_write_1h' is not read"):
        read(text, column="cache_write_tokens=cache_write_5m")
    column = {"cache_write_tokens": "cache_write_5m+cache_write_1h"}
    assert "--column timestamp=date+time" in read(text, column=column).warnings[0]
    assert totals(read(text, column=column | {"timestamp": "date+time"})) == (2, 3130, 2, 5)


def test_a_count_of_messages_is_no_prompt(read):
    rows = table(messages=[2, 4, 6], prompt=[{"id": "greeting", "version": 3}] * 3)
    assert contents(read(rows)) == contents(read(table()))


def test_calls_that_failed_or_generate_nothing_are_skipped(read):
    rows = table(status=[200, 429, 200], path=["/v1/chat", "/v1/chat", "/v1/embeddings"])
    rows[1]["input_tokens"] = None
    assert (totals(read(rows)), read(rows).skipped) == ((1, 100, 5, 0), 2)


def test_a_row_of_totals_is_no_request(read):
    with pytest.raises(DataError, match="line 4: this is a row of totals"):
        read("user,input_tokens,output_tokens\na,5,1\nb,6,1\nTotal,11,2\n")


def test_dates_without_a_time_of_day_show_no_load(read):
    rows = [table()[0] | {"timestamp": f"2026-06-0{1 + n % 3}", "id": n} for n in range(30)]
    assert unknown(read(rows)) == ["clock_too_coarse"]
    assert unknown(read(rows, spread_ties=True)) == []
