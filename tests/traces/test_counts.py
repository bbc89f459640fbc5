"""Each provider's way of counting, and the reading held against the log's own evidence."""

import json

import pytest

from kvreplay.errors import DataError
from kvreplay.trace.read.formats.usage import read_usage
from traces.helpers import ceiling_tokens, row
from traces.samples import SECRET, at, chat, span

IN_DETAILS = {"prompt_tokens_details": {"cached_tokens": 600}}
# Each is a prompt of 1,000 tokens, 600 of them cached, and 50 tokens of output, 30 of them thought.
USAGES = {
    "OpenAI": IN_DETAILS
    | {"prompt_tokens": 1000, "completion_tokens": 50, "total_tokens": 1050}
    | {"completion_tokens_details": {"reasoning_tokens": 30}},
    "Responses": {"input_tokens": 1000, "input_tokens_details": {"cached_tokens": 600}}
    | {"output_tokens": 50, "output_tokens_details": {"reasoning_tokens": 30}},
    "Anthropic": {"input_tokens": 300, "cache_read_input_tokens": 600, "output_tokens": 50}
    | {"cache_creation_input_tokens": 100, "cache_creation": {"ephemeral_5m_input_tokens": 100}},
    "Bedrock": {"inputTokens": 300, "cacheReadInputTokens": 600, "cacheWriteInputTokens": 100}
    | {"cacheReadInputTokenCount": 600, "outputTokens": 50, "totalTokens": 1050},
    "Gemini": {"promptTokenCount": 900, "cachedContentTokenCount": 600, "candidatesTokenCount": 20}
    | {"thoughtsTokenCount": 30, "toolUsePromptTokenCount": 100, "totalTokenCount": 1050},
    "xAI": IN_DETAILS
    | {"prompt_tokens": 1000, "completion_tokens": 20, "total_tokens": 1050}
    | {"completion_tokens_details": {"reasoning_tokens": 30}},
    "DeepSeek": {"prompt_tokens": 1000, "prompt_cache_hit_tokens": 600, "completion_tokens": 50}
    | {"prompt_cache_miss_tokens": 400},
    "Moonshot": {"prompt_tokens": 1000, "cached_tokens": 600, "completion_tokens": 50},
    "LiteLLM": IN_DETAILS
    | {"prompt_tokens": 1000, "completion_tokens": 50, "cache_read_input_tokens": 600},
    "LangChain": {"input_tokens": 1000, "input_token_details": {"cache_read": 600}}
    | {"output_tokens": 50, "total_tokens": 1050},
    "a gateway that renames Anthropic's": {"prompt_tokens": 400, "cache_read_input_tokens": 600}
    | {"completion_tokens": 50, "total_tokens": 1050},
    "one that has summed them": {"input_tokens": 1000, "cache_read_input_tokens": 600}
    | {"output_tokens": 50, "total_tokens": 1050},
}


def lengths(trace):
    return list(zip(trace.input_tokens.tolist(), trace.output_tokens.tolist(), strict=True))


@pytest.mark.parametrize("provider", USAGES)
def test_every_provider_counts_the_same_request(read, provider):
    usage = USAGES[provider]
    assert read_usage(usage)[:3] == (1000, 50, 600)  # as the recorder does
    logs = [{"messages": chat(SECRET), "response": {"usage": usage}}]
    logs += [{"usage": usage}] * (provider != "Gemini")
    for record in logs:
        trace = read([{"timestamp": at(0)} | record])
        assert (lengths(trace), trace.observed_cached_tokens.tolist()) == ([(1000, 50)], [600])


def test_one_span_shows_how_its_model_counts_in_all_the_others(read):
    def counted(second, model, new, cached):
        counts = {"usage.input_tokens": new, "usage.cache_read.input_tokens": cached}
        return span(second, counts | {"usage.output_tokens": 5, "request.model": model})

    spans = [counted(0, "a", 8, 900), counted(3, "a", 2000, 900), counted(6, "b", 2000, 900)]
    assert read(spans).input_tokens.tolist() == [908, 2900, 2000]


def test_one_row_shows_that_reasoning_is_not_in_the_output(read):
    header = "prompt_tokens,completion_tokens,reasoning_tokens\n"
    assert read(header + "9,100,40\n9,50,30\n").output_tokens.tolist() == [100, 50]
    assert read(header + "9,100,40\n9,50,300\n").output_tokens.tolist() == [140, 350]


def test_a_total_that_nothing_explains_is_refused(read):
    usage = {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 700}
    with pytest.raises(DataError, match="line 1: total_tokens is 700, but the prompt has 100"):
        read([usage])
    assert lengths(read([usage], column="total_tokens=none")) == [(100, 20)]
    assert lengths(read([usage | {"x": 580}], column="thought_tokens=x")) == [(100, 600)]
    assert lengths(read([usage | {"total_tokens": 121}])) == [(100, 20)]
    assert lengths(read([{"model": "gemini-3", "messages": chat("a"), "usage": usage}])) == [
        (100, 600)
    ]
    assert lengths(read([{"prompt_tokens": 100, "total_tokens": 700}])) == [(100, 600)]


def test_an_unknown_count_in_a_usage_is_refused(read):
    usage = {"input_tokens": 3, "output_tokens": 5, "cache_loaded_tokens": 900}
    with pytest.raises(DataError, match="its usage has 'cache_loaded_tokens'"):
        read([{"messages": chat("a"), "usage": usage}])


def test_cached_tokens_above_the_prompt_are_refused_until_they_are_named(read):
    text = "input_length,output_length,cached_tokens\n500,1,0\n20,1,500\n"
    with pytest.raises(DataError, match="line 3: 500 tokens are cached of a prompt of 20"):
        read(text)
    assert read(text, column="cache_read_tokens=cached_tokens").input_tokens.tolist() == [500, 520]
    assert read(text, column="cached_tokens=none").input_tokens.tolist() == [500, 20]


def test_hits_far_above_the_ceiling_are_refused(read):
    rows = [row(1030, [n, 1, 2], 1000 * n, cached_tokens=1024 * (n > 0)) for n in range(6)]
    with pytest.raises(DataError, match=r"99\.4% of the prompt tokens were cached, .* allow 0\.0%"):
        read(rows)
    assert ceiling_tokens(read(rows, column="cached_tokens=none")) == 0
    assert ceiling_tokens(read(rows, column="hash_ids=none")) == 5 * 1024


def test_a_cache_that_was_warm_at_the_start_is_no_misreading(read):
    rows = [row(1030, [n % 2, 5, 9 + n], 1000 * n, cached_tokens=1024) for n in range(6)]
    assert ceiling_tokens(read(rows)) == 4 * 1024


def test_without_prompts_the_hits_are_those_that_the_log_observed(read):
    prompts = [(1600, 0), (3200, 0), (1900, 1600), (3520, 3200), (2000, 1888), (900, 800)]
    names = ("input_length", "cached_tokens")
    rows = [dict(zip(names, each, strict=True), output_length=1) for each in prompts]
    assert ceiling_tokens(read(rows)) == 1600 + 3200 + 1888 + 800


def test_claude_codes_billing_block_is_no_part_of_the_prompt(read):
    def call(mark):
        texts = (f"x-anthropic-billing-header: cch={mark};", SECRET)
        system = [{"type": "text", "text": text} for text in texts]
        return {"system": system, "messages": chat("go"), "output_length": 1}

    assert ceiling_tokens(read([call("1a"), call("2b")])) == 64  # of 76 tokens


@pytest.mark.parametrize(
    ("values", "ms"),
    [
        ({"wait": 0.25}, {"ttft_ms": [250]}),
        ({"wait": 250}, {"ttft_ms": [250]}),
        ({"wait": 2.5, "took": 4}, {"ttft_ms": [2500], "e2e_ms": [4000]}),
        ({"wait": 2.5}, "2.5 ms to the first token"),
        ({"wait": 2.5e8}, "to the first token"),
        ({"ttft_ms": 0.25}, "by ttft_ms, requests take 250 µs"),
        ({"ttft_ms": 900, "e2e_ms": 90}, "ttft_ms is mostly longer than e2e_ms"),
    ],
)
def test_a_latency_is_read_in_the_one_unit_that_is_possible(read, values, ms):
    column = {
        field: name for field, name in (("ttft_ms", "wait"), ("e2e_ms", "took")) if name in values
    }
    text = json.dumps(row(600, [0, 1], output=100, **values))
    if isinstance(ms, dict):
        assert read(text, column=column).observations() == ms
    else:
        with pytest.raises(DataError, match=ms):
            read(text, column=column)


def test_cache_read_tokens_may_be_in_the_input_or_beside_it(read):
    text = "input_tokens,output_tokens,cache_read_tokens\n900,1,600\n"
    with pytest.raises(DataError, match="--column cached_tokens=NAME if so"):
        read(text)
    assert lengths(read(text, column="cached_tokens=cache_read_tokens")) == [(900, 1)]
    assert lengths(read(text, column="cache_read_tokens=cache_read_tokens")) == [(1500, 1)]
    assert lengths(read(text + "4,1,1500\n")) == [(1500, 1), (1504, 1)]


def test_anthropics_writes_may_be_counted_only_by_their_lifetimes():
    writes = {"ephemeral_5m_input_tokens": 100, "ephemeral_1h_input_tokens": 20}
    assert read_usage({"input_tokens": 3, "cache_creation": writes}).prompt == 123
