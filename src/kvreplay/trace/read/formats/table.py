"""Every format, in the order in which they are tried: the most particular first."""

from kvreplay.trace.read.formats.dynamo import DYNAMO
from kvreplay.trace.read.formats.lengths import AZURE, BURSTGPT, VIDUR
from kvreplay.trace.read.formats.lmcache import LMCACHE
from kvreplay.trace.read.formats.mooncake import AIPERF, BAILIAN, BASETEN, CUSTOM, MOONCAKE
from kvreplay.trace.read.formats.native import NATIVE
from kvreplay.trace.read.formats.openai import OPENAI
from kvreplay.trace.read.formats.tokens import TOKENS
from kvreplay.trace.read.formats.weka import WEKA

FORMATS = {
    each.name: each
    for each in (
        NATIVE,
        WEKA,
        DYNAMO,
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
