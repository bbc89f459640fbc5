"""Runs SGLang's event loop through a trace, standing in for the model, the clock and sockets."""

import tempfile
from array import array
from collections.abc import Sequence
from pathlib import Path

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.io_struct import TokenizedGenerateReqInput
from sglang.srt.managers.req import Req
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.sampling.sampling_params import SamplingParams

from oracle.clock import Clock
from oracle.records import Request, Result, Settings
from oracle.sglang.engine import EOS, build_scheduler


def run(settings: Settings, requests: Sequence[Request]) -> list[Result]:
    """Serve the requests on one replica. Each needs an id for every token. Once a process."""
    with tempfile.TemporaryDirectory() as folder:
        tempfile.tempdir = folder  # SGLang leaves its sockets' files there
        driver = Driver(settings, requests, Path(folder))
        driver.scheduler.run_event_loop()
    return driver.clock.results()


class Driver:
    def __init__(self, settings: Settings, requests: Sequence[Request], folder: Path) -> None:
        self.settings, self.requests = settings, requests
        self.clock = Clock(settings, requests)
        self.tokens = [[EOS + 1 + id_ for id_ in request.ids] for request in requests]
        self.has_priorities = len({request.priority for request in requests}) > 1
        vocabulary = max(map(max, self.tokens)) + 1
        self.scheduler = engine = build_scheduler(settings, vocabulary, self.has_priorities, folder)
        self.process_batch_result = engine.process_batch_result
        engine.process_batch_result = self.read_output
        engine.model_worker.forward_batch_generation = self.forward
        engine.maybe_sleep_on_idle = self.sleep
        receiver = type(engine.request_receiver)  # its instances are frozen, as the streamer's are
        receiver.recv_requests, receiver.wait_for_progress = self.recv_requests, self.stall
        type(engine.output_streamer).stream_output = self.stream_output

    def sleep(self) -> None:
        if self.clock.pending:
            self.clock.skip_to_next_arrival()
        else:
            self.scheduler.gracefully_exit = True

    def stall(self) -> None:
        raise ValueError(f"a request does not fit in {self.settings.pages} pages, even alone")

    def recv_requests(self, **_: object) -> list[TokenizedGenerateReqInput]:
        return [self.engine_request(index) for index in self.clock.arrivals()]

    def engine_request(self, index: int) -> TokenizedGenerateReqInput:
        request, is_exact = self.requests[index], self.settings.exact_lengths
        limit = request.output_tokens if is_exact else None
        sampling = SamplingParams(max_new_tokens=limit, ignore_eos=is_exact)
        sampling.normalize(None)
        return TokenizedGenerateReqInput(
            rid=str(index),
            input_text=None,
            input_ids=array("q", self.tokens[index][: request.input_tokens]),
            input_embeds=None,
            mm_inputs=None,
            token_type_ids=None,
            sampling_params=sampling,
            return_logprob=False,
            logprob_start_len=-1,
            top_logprobs_num=0,
            token_ids_logprob=None,
            stream=True,
            priority=request.priority if self.has_priorities else None,
        )

    def forward(self, batch: ScheduleBatch, **_: object) -> GenerationBatchResult:
        """Samples each request's next token of the trace, or EOS in place of its last."""
        sampled = []
        for each, length in zip(batch.reqs, batch.seq_lens.tolist(), strict=True):
            index = int(each.rid)
            self.clock.hit_tokens.setdefault(index, each.prefix_len)
            tokens = self.tokens[index]
            sampled.append(tokens[length] if length < len(tokens) - 1 else EOS)
        self.clock.launch_step(len(batch.out_cache_loc))
        return GenerationBatchResult(
            logits_output=LogitsProcessorOutput(next_token_logits=None),
            next_token_ids=torch.tensor(sampled),
        )

    def read_output(self, batch: ScheduleBatch, result: GenerationBatchResult) -> None:
        self.clock.wait_for_step()
        self.process_batch_result(batch, result)

    def stream_output(self, requests: list[Req], *_: object) -> None:
        for each in requests:
            if each.output_ids:
                self.clock.token_sent(int(each.rid))
                self.clock.preemptions[int(each.rid)] = each.retraction_count
