"""The virtual time of a scheduler and of the GPU that it feeds."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence

from oracle.records import Request, Result, Settings


class Clock:
    """Scheduling takes no time. The GPU runs steps in order, and the scheduler waits for each."""

    def __init__(self, settings: Settings, requests: Sequence[Request]) -> None:
        self.settings, self.requests = settings, requests
        self.pending = deque(sorted(range(len(requests)), key=lambda i: requests[i].arrival_ms))
        self.now_ms = self.gpu_free_ms = float("-inf")
        self.step_ends_ms: deque[float] = deque()  # of the steps whose output has not been read
        self.hit_tokens: dict[int, int] = {}
        self.ttft_ms: dict[int, float] = {}
        self.e2e_ms: dict[int, float] = {}
        self.preemptions: Counter[int] = Counter()

    def skip_to_next_arrival(self) -> None:
        self.now_ms = max(self.now_ms, self.requests[self.pending[0]].arrival_ms)

    def arrivals(self) -> Iterator[int]:
        while self.pending and self.requests[self.pending[0]].arrival_ms <= self.now_ms:
            yield self.pending.popleft()

    def launch_step(self, tokens: int) -> None:
        duration_ms = self.settings.step_ms + self.settings.token_ms * tokens if tokens else 0
        self.gpu_free_ms = max(self.gpu_free_ms, self.now_ms) + duration_ms
        self.step_ends_ms.append(self.gpu_free_ms)

    def wait_for_step(self) -> None:
        self.now_ms = max(self.now_ms, self.step_ends_ms.popleft())

    def token_sent(self, index: int) -> None:
        self.e2e_ms[index] = self.now_ms - self.requests[index].arrival_ms
        self.ttft_ms.setdefault(index, self.e2e_ms[index])

    def results(self) -> list[Result]:
        return [
            Result(self.hit_tokens[i], self.ttft_ms[i], self.e2e_ms[i], self.preemptions[i])
            for i in range(len(self.requests))
        ]


class PipelineClock(Clock):
    """Each stage takes steps in order. A decode starts once its last token has been sampled."""

    def __init__(self, settings: Settings, requests: Sequence[Request]) -> None:
        super().__init__(settings, requests)
        self.free_ms = [self.now_ms] * settings.stages
        self.sampled_ms: dict[str, float] = {}

    def send_through(self, tokens: int, sampled: dict[str, list[int]]) -> None:
        stage_ms = (self.settings.step_ms + self.settings.token_ms * tokens) / self.settings.stages
        time_ms = max([self.now_ms, *(self.sampled_ms.get(each, self.now_ms) for each in sampled)])
        for stage, free_ms in enumerate(self.free_ms if tokens else ()):
            time_ms = self.free_ms[stage] = max(time_ms, free_ms) + stage_ms
        self.sampled_ms |= {each: time_ms for each, token in sampled.items() if token}
        self.step_ends_ms.append(time_ms)

    def arrival_comes_first(self) -> bool:
        if not (self.pending and self.step_ends_ms):
            return False
        return self.requests[self.pending[0]].arrival_ms < self.step_ends_ms[0]
