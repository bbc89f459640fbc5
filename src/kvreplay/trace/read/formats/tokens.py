"""Prompts as token ids, which we hash into blocks. LLMServingSim's rows may have only lengths."""

from kvreplay.trace.read.formats.format import Format

_PROMPT = ("input_tok_ids", "prompt_token_ids", "input_ids", "token_ids")

TOKENS = Format(
    "tokens",
    marks=tuple((name,) for name in (*_PROMPT, "input_toks")),
    unless=("hash_ids",),
    names={
        "token_ids": _PROMPT,
        "timestamp": ("arrival_time_ns",),
        "input_length": ("input_toks",),
        "output_length": ("output_toks", "completion_tokens"),
        "output_token_ids": ("output_tok_ids", "output_ids", "completion_token_ids"),
    },
)
