"""Every format, in the order in which they are tried: the most particular first."""

from kvreplay.trace.formats import (
    aiperf,
    azure,
    bailian,
    baseten,
    burstgpt,
    custom,
    dynamo,
    lmcache,
    mooncake,
    native,
    openai,
    tokens,
    vidur,
    weka,
)

FORMATS = {
    module.FORMAT.name: module.FORMAT
    for module in (
        native,
        weka,
        dynamo,
        baseten,
        azure,
        vidur,
        burstgpt,
        bailian,
        tokens,
        openai,
        lmcache,
        aiperf,
        mooncake,
        custom,
    )
}
