"""Replicas whose latencies can be worked by hand: a tenth of a second a step, a request at a time.

A step computes up to 100 prompt tokens, so the default request is served in one step.
"""

import kvreplay


class Tenth(kvreplay.CostModel):
    def seconds(self, step):
        return 0.1


TENTHS = {"model": "llama-3.1-8b", "gpu": "h100", "tp": 1, "cost": Tenth, "time_unit": "ms"}
TENTHS |= {"max_seqs": 1, "max_batch_tokens": 100, "layout": "colocated", "router": "least-loaded"}


def requests_at(times_s, each=1, prompt=100, output=1, **columns):
    """So many requests arrive together at each of these times."""
    lengths = {"input_length": prompt, "output_length": output}
    return [
        {"timestamp": round(1000 * time_s), **lengths, **columns}
        for time_s in times_s
        for _ in range(each)
    ]


def served(rows, **options):
    [serving] = kvreplay.run(rows, **TENTHS | options).summary.serving
    return serving


def planned(rows, **options):
    """By default no request may wait for another's step."""
    target = {"slo_ttft": "150ms", "slo_tpot": "1s", "attainment": 1.0}
    return kvreplay.plan(rows, **TENTHS | target | {"gpus": 12, "workers": 1} | options).summary
