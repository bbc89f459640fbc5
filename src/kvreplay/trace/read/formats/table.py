"""Every format, in the order in which they are tried: the most particular first."""

from kvreplay.trace.read.formats.agents import ATIF, CLAUDE_CODE, GEMINI_CLI, PI
from kvreplay.trace.read.formats.aiperf_export import AIPERF_EXPORT
from kvreplay.trace.read.formats.codex import CODEX
from kvreplay.trace.read.formats.dynamo import DYNAMO, DYNAMO_AGENTIC
from kvreplay.trace.read.formats.gateways import AIBRIX, BEDROCK, BLIS, LANGFUSE, MULTI_ROUND_QA
from kvreplay.trace.read.formats.lengths import AZURE, BURSTGPT, USAGE, VIDUR
from kvreplay.trace.read.formats.litellm import LITELLM
from kvreplay.trace.read.formats.llmservingsim import LLMSERVINGSIM
from kvreplay.trace.read.formats.lmcache import LMCACHE, LMCACHE_HASHES, TEXT
from kvreplay.trace.read.formats.mooncake import (
    AIPERF,
    AIPERF_TURNS,
    BAILIAN,
    BASETEN,
    CUSTOM,
    MOONCAKE,
)
from kvreplay.trace.read.formats.native import NATIVE, NATIVE_JSONL
from kvreplay.trace.read.formats.openai import AIPERF_PAYLOAD, OPENAI
from kvreplay.trace.read.formats.otel import OTEL
from kvreplay.trace.read.formats.ragpulse import RAGPULSE
from kvreplay.trace.read.formats.recording import RECORDING
from kvreplay.trace.read.formats.sglang import SGLANG
from kvreplay.trace.read.formats.tokens import TOKENS
from kvreplay.trace.read.formats.transcripts import MESSAGES, SHAREGPT, SWE_AGENT
from kvreplay.trace.read.formats.weka import WEKA

FORMATS = {
    each.name: each
    for each in (
        NATIVE,
        NATIVE_JSONL,
        RECORDING,
        WEKA,
        DYNAMO,
        DYNAMO_AGENTIC,
        SGLANG,
        CLAUDE_CODE,
        CODEX,
        GEMINI_CLI,
        PI,
        ATIF,
        AIPERF_EXPORT,
        OTEL,
        LITELLM,
        LANGFUSE,
        BEDROCK,
        BLIS,
        AIBRIX,
        MULTI_ROUND_QA,
        LMCACHE_HASHES,
        LLMSERVINGSIM,
        RAGPULSE,
        SHAREGPT,
        SWE_AGENT,
        MESSAGES,
        BASETEN,
        AZURE,
        VIDUR,
        BURSTGPT,
        BAILIAN,
        TOKENS,
        AIPERF_PAYLOAD,
        OPENAI,
        LMCACHE,
        TEXT,
        AIPERF_TURNS,
        AIPERF,
        MOONCAKE,
        USAGE,
        CUSTOM,
    )
}
