"""The commands with which AIPerf 0.13.0 and `vllm bench serve` 0.35.0 send an exported load."""

from typing import NamedTuple

from kvreplay.experiment.command import shell_line

RESULTS = {"aiperf": "profile_export.jsonl", "vllm": "results.json"}


class ExportedLoad(NamedTuple):
    path: str
    requests: int
    block_size: int
    has_sessions: bool

    @property
    def folder(self) -> str:
        """The folder for the generator's results."""
        return self.path.rpartition(".")[0] + "-results"

    def command(self, generator: str, model: str, url: str) -> str:
        words = self._aiperf(url) if generator == "aiperf" else self._vllm(url)
        return shell_line([*words, f"--model={model}"])

    def _aiperf(self, url: str) -> list[object]:
        # Only chat has turns, but its template lengthens each prompt a little.
        api = "chat" if self.has_sessions else "completions"
        return [
            *("aiperf", "profile", "--url", url, "--endpoint-type", api, "--streaming"),
            *(f"--input-file={self.path}", "--custom-dataset-type", "mooncake_trace"),
            *("--fixed-schedule", "--isl-block-size", self.block_size),
            *("--extra-inputs", "ignore_eos:true", "--use-server-token-count"),
            *("--no-gpu-telemetry", "--no-server-metrics", f"--artifact-dir={self.folder}"),
        ]

    def _vllm(self, url: str) -> list[object]:
        return [
            *("vllm", "bench", "serve", "--base-url", url, "--dataset-name", "timed_trace"),
            *(f"--dataset-path={self.path}", "--num-prompts", self.requests, "--ignore-eos"),
            *("--timed-trace-chunk-hash-size", self.block_size),
            *("--timed-trace-sec-multiplier", 0.001, "--save-result", "--save-detailed"),
            *(f"--result-dir={self.folder}", "--result-filename", RESULTS["vllm"]),
        ]
