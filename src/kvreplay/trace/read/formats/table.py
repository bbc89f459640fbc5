"""Every format, in the order in which they are tried: the most particular first."""

from kvreplay.trace.read.formats.aiperf_export import AIPERF_EXPORT
from kvreplay.trace.read.formats.claude_code import CLAUDE_CODE
from kvreplay.trace.read.formats.codex import CODEX
from kvreplay.trace.read.formats.dynamo import DYNAMO
from kvreplay.trace.read.formats.lengths import AZURE, BURSTGPT, VIDUR
from kvreplay.trace.read.formats.litellm import LITELLM
from kvreplay.trace.read.formats.llmservingsim import LLMSERVINGSIM
from kvreplay.trace.read.formats.lmcache import LMCACHE
from kvreplay.trace.read.formats.lmcache_hashes import LMCACHE_HASHES
from kvreplay.trace.read.formats.mooncake import AIPERF, BAILIAN, BASETEN, CUSTOM, MOONCAKE
from kvreplay.trace.read.formats.native import NATIVE
from kvreplay.trace.read.formats.openai import OPENAI
from kvreplay.trace.read.formats.otel import OTEL
from kvreplay.trace.read.formats.ragpulse import RAGPULSE
from kvreplay.trace.read.formats.sglang import SGLANG
from kvreplay.trace.read.formats.sharegpt import SHAREGPT
from kvreplay.trace.read.formats.tokens import TOKENS
from kvreplay.trace.read.formats.weka import WEKA

FORMATS = {
    each.name: each
    for each in (
        NATIVE,
        WEKA,
        DYNAMO,
        SGLANG,
        CLAUDE_CODE,
        CODEX,
        AIPERF_EXPORT,
        OTEL,
        LITELLM,
        LMCACHE_HASHES,
        LLMSERVINGSIM,
        RAGPULSE,
        SHAREGPT,
        BASETEN,
        AZURE,
        VIDUR,
        BURSTGPT,
        BAILIAN,
        TOKENS,
        OPENAI,
        LMCACHE,
        AIPERF,
        MOONCAKE,
        CUSTOM,
    )
}
