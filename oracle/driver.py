"""Steps vLLM's scheduler through a trace, standing in for the model and the clock."""

from collections import deque
from collections.abc import Sequence

from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request as EngineRequest

from oracle.engine import build_scheduler
from oracle.records import Outcome, Request, Result, Settings

TOKEN = 0  # every token: blocks are told apart by the trace's ids, not by their content


def run(settings: Settings, requests: Sequence[Request]) -> Outcome:
    """Serve the requests on one replica. Those that have arrived when a step starts can join it."""
    scheduler = build_scheduler(settings)
    pending = deque(sorted(range(len(requests)), key=lambda i: requests[i].arrival_ms))
    hit_tokens: dict[int, int] = {}
    ttft_ms: dict[int, float] = {}
    e2e_ms: dict[int, float] = {}
    preemptions = 0
    now_ms = float("-inf")
    while pending or scheduler.has_unfinished_requests():
        if not scheduler.has_unfinished_requests():
            now_ms = max(now_ms, requests[pending[0]].arrival_ms)
        while pending and requests[pending[0]].arrival_ms <= now_ms:
            index = pending.popleft()
            scheduler.add_request(engine_request(index, requests[index], settings.block_size))

        step = scheduler.schedule()
        if step.total_num_scheduled_tokens == 0:
            stuck = scheduler.waiting.peek_request().request_id
            raise ValueError(f"request {stuck} does not fit in {settings.pages} pages, even alone")
        preemptions += len(step.preempted_req_ids)
        for admitted in step.scheduled_new_reqs:
            hit_tokens.setdefault(int(admitted.req_id), admitted.num_computed_tokens)

        now_ms += settings.step_ms + settings.token_ms * step.total_num_scheduled_tokens
        for client in scheduler.update_from_output(step, sample(scheduler, step)).values():
            for output in client.outputs:
                index = int(output.request_id)
                e2e_ms[index] = now_ms - requests[index].arrival_ms
                ttft_ms.setdefault(index, e2e_ms[index])
    results = [Result(hit_tokens[i], ttft_ms[i], e2e_ms[i]) for i in range(len(requests))]
    return Outcome(preemptions, results)


def engine_request(index: int, request: Request, block_size: int) -> EngineRequest:
    def name(block: int) -> bytes:
        is_listed = block < len(request.ids)
        return (f"id {request.ids[block]}" if is_listed else f"own {index} {block}").encode()

    def new_block_hashes(growing: EngineRequest) -> list[bytes]:
        full_blocks = growing.num_tokens // block_size
        return [name(block) for block in range(len(growing.block_hashes), full_blocks)]

    return EngineRequest(
        request_id=str(index),
        prompt_token_ids=[TOKEN] * request.input_tokens,
        sampling_params=SamplingParams(max_tokens=request.output_tokens, ignore_eos=True),
        pooling_params=None,
        arrival_time=request.arrival_ms / 1000,
        block_hasher=new_block_hashes,
    )


def sample(scheduler: Scheduler, step: SchedulerOutput) -> ModelRunnerOutput:
    """One token for each scheduled request that is past its prefill."""
    ids = list(step.num_scheduled_tokens)
    tokens = [[] if scheduler.requests[id_].is_prefill_chunk else [TOKEN] for id_ in ids]
    return ModelRunnerOutput(req_ids=ids, sampled_token_ids=tokens)
