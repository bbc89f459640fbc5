"""Steps vLLM's scheduler through a trace, standing in for the model and the clock."""

from collections import deque
from collections.abc import Sequence

from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request as EngineRequest

from oracle.clock import Clock, PipelineClock
from oracle.records import Request, Result, Settings
from oracle.vllm.engine import MAX_MODEL_LEN, build_scheduler

TOKEN = 0  # every token but the last: blocks are told apart by the trace's ids
EOS = 1


def run(settings: Settings, requests: Sequence[Request]) -> list[Result]:
    """Serve the requests on one replica, in the order of `EngineCore.step_with_batch_queue`."""
    scheduler = build_scheduler(settings, len({request.priority for request in requests}) > 1)
    if settings.stages > 1:
        return run_pipeline(scheduler, PipelineClock(settings, requests))
    clock = Clock(settings, requests)
    in_flight: deque[tuple[SchedulerOutput, ModelRunnerOutput]] = deque()
    while clock.pending or in_flight or scheduler.has_unfinished_requests():
        if not in_flight and not scheduler.has_unfinished_requests():
            clock.skip_to_next_arrival()
        for index in clock.arrivals():
            scheduler.add_request(engine_request(index, requests[index], settings))

        step = schedule(scheduler, clock)
        if step.total_num_scheduled_tokens > 0:
            clock.launch_step(step.total_num_scheduled_tokens)
            in_flight.append((step, sample(scheduler, step, requests)))
            if len(in_flight) < scheduler.vllm_config.max_concurrent_batches:
                continue
        elif not in_flight:
            stuck = scheduler.waiting.peek_request().request_id
            raise ValueError(f"request {stuck} does not fit in {settings.pages} pages, even alone")

        take_output(scheduler, clock, *in_flight.popleft())
    return clock.results()


def run_pipeline(scheduler: Scheduler, clock: PipelineClock) -> list[Result]:
    """The same. Empty steps take their turns, and a request that comes takes a free place."""
    requests, depth = clock.requests, scheduler.vllm_config.max_concurrent_batches
    in_flight: deque[tuple[SchedulerOutput, ModelRunnerOutput]] = deque()
    while clock.pending or in_flight or scheduler.has_requests():
        if not in_flight and not scheduler.has_requests():
            clock.skip_to_next_arrival()
        for index in clock.arrivals():
            scheduler.add_request(engine_request(index, requests[index], clock.settings))
        if scheduler.should_schedule():
            step = schedule(scheduler, clock)
            in_flight.append((step, output := sample(scheduler, step, requests)))
            sampled = dict(zip(output.req_ids, output.sampled_token_ids, strict=True))
            clock.send_through(step.total_num_scheduled_tokens, sampled)
            if len(in_flight) < depth:
                continue
        if len(in_flight) < depth and clock.arrival_comes_first():
            clock.skip_to_next_arrival()
        elif in_flight:
            take_output(scheduler, clock, *in_flight.popleft())
    return clock.results()


def schedule(scheduler: Scheduler, clock: Clock) -> SchedulerOutput:
    step = scheduler.schedule()
    clock.preemptions.update(map(int, step.preempted_req_ids))
    for admitted in step.scheduled_new_reqs:
        clock.hit_tokens.setdefault(int(admitted.req_id), admitted.num_computed_tokens)
    return step


def take_output(
    scheduler: Scheduler, clock: Clock, step: SchedulerOutput, sampled: ModelRunnerOutput
) -> None:
    clock.wait_for_step()
    for client in scheduler.update_from_output(step, sampled).values():
        for output in client.outputs:
            clock.token_sent(int(output.request_id))


def engine_request(index: int, request: Request, settings: Settings) -> EngineRequest:
    def name(block: int) -> bytes:
        is_listed = block < len(request.ids)
        return (f"id {request.ids[block]}" if is_listed else f"own {index} {block}").encode()

    def new_block_hashes(growing: EngineRequest) -> list[bytes]:
        full_blocks = growing.num_tokens // settings.block_size
        return [name(block) for block in range(len(growing.block_hashes), full_blocks)]

    if settings.exact_lengths:
        sampling = SamplingParams(max_tokens=request.output_tokens, ignore_eos=True)
    else:
        sampling = SamplingParams(max_tokens=MAX_MODEL_LEN // 2, stop_token_ids=[EOS])
    return EngineRequest(
        request_id=str(index),
        prompt_token_ids=[TOKEN] * request.input_tokens,
        sampling_params=sampling,
        priority=request.priority,
        pooling_params=None,
        arrival_time=request.arrival_ms / 1000,
        block_hasher=new_block_hashes,
    )


def sample(
    scheduler: Scheduler, step: SchedulerOutput, requests: Sequence[Request]
) -> ModelRunnerOutput:
    """One token for each scheduled request that is past its prefill."""

    def tokens(scheduled: EngineRequest) -> list[int]:
        request = requests[int(scheduled.request_id)]
        is_last = scheduled.num_computed_tokens + 1 >= request.input_tokens + request.output_tokens
        return [] if scheduled.is_prefill_chunk else [EOS if is_last else TOKEN]

    ids = list(step.num_scheduled_tokens)
    sampled = [tokens(scheduler.requests[id_]) for id_ in ids]
    return ModelRunnerOutput(req_ids=ids, sampled_token_ids=sampled)
