"""A request while it is in the cluster."""

# Compiled by mypyc.
from librt.vecs import vec
from mypy_extensions import i64

from kvreplay.cache.extent import NONE, Extent
from kvreplay.interfaces import Request
from kvreplay.serving.link import Link
from kvreplay.serving.spec import Workload


class Requests:
    """The workload's columns, in a form that compiled code reads directly."""

    def __init__(self, workload: Workload) -> None:
        self.input_tokens = vec[i64](workload.input_tokens)
        self.output_tokens = vec[i64](workload.output_tokens)
        self.chain = vec[i64](workload.prompts.chain)
        self.cacheable = vec[i64](workload.prompts.cacheable)
        self.hittable = vec[i64](workload.prompts.hittable)
        self.conversation = vec[i64](workload.conversation)
        self.warmup: i64 = workload.warmup_requests


class Job:
    def __init__(self, requests: Requests, index: i64, arrival: i64) -> None:
        self.index = index
        self.arrival = arrival
        self.prompt = requests.input_tokens[index]
        self.output = requests.output_tokens[index]
        self.chain = requests.chain[index]
        self.cacheable = requests.cacheable[index]
        self.hittable = requests.hittable[index]
        self.conversation = requests.conversation[index]
        self.measured = index >= requests.warmup
        # Progress, in tokens.
        self.known = self.prompt  # the prompt and what has been generated
        self.computed: i64 = 0  # those with KV, counting the step in flight
        self.decoding = False
        self.in_step = False
        # What it holds on its replica.
        self.replica: i64 = NONE
        self.tip: Extent | None = None
        self.room: i64 = 0  # tokens that its blocks can take
        self.state_blocks: i64 = 0
        self.arriving_blocks: i64 = 0  # the prefix that it will hold once its KV has come
        self.ready_at: i64 = NONE
        self.owed: i64 = 0  # its part of the replica's queued prefill tokens
        # Under PD, what it holds on the prefill replica until the transfer ends.
        self.link: Link | None = None
        self.source_tip: Extent | None = None
        self.source_private: i64 = 0
        # The record.
        self.prefill_replica: i64 = NONE
        self.cached_tokens: i64 = NONE
        self.once_cached: i64 = 0  # blocks, at first admission
        self.admitted: i64 = NONE
        self.since = arrival  # when its present wait began
        self.queue: i64 = 0
        self.transfer: i64 = 0
        self.prefill: i64 = NONE
        self.first_token: i64 = NONE
        self.last_token: i64 = NONE

    def tokens_left(self) -> i64:
        return self.prompt + self.output - self.known

    def view(self) -> Request:
        arrival_s = float(self.arrival) / 1e12
        return Request(self.index, arrival_s, self.prompt, self.output, self.conversation)
