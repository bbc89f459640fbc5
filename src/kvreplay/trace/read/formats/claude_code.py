"""Claude Code's session files: a line for each message, and for each part of a reply."""

from collections.abc import Iterator

from kvreplay.trace.read.formats.format import Format, Record, member, nested
from kvreplay.trace.read.formats.responses import read_usage
from kvreplay.trace.read.formats.unpacking import OWN_NAMES, Unpacking, elapsed_ns, given


def _requests(record: Record, file: Unpacking) -> Iterator[Record]:
    kind, time = member(record, "type"), member(record, "timestamp")
    if kind not in ("user", "assistant"):
        return
    agent = str(member(record, "sessionId"))
    if member(record, "isSidechain"):
        agent += f" {member(record, 'agentId')}"  # a sub-agent has a history of its own
    # A request leaves when the message before it is complete.
    sent, file.memory[agent] = file.memory.get(agent), time
    model = nested(record, "message.model")
    if kind == "user" or model == "<synthetic>":  # the client's own words, such as an error
        return
    prompt, output, cached = read_usage(nested(record, "message.usage"))
    yield given(
        timestamp=sent or time,
        input_length=prompt,
        output_length=output,
        session_id=agent,
        request_key=nested(record, "message.id", "requestId"),
        model=model,
        e2e_ns=elapsed_ns(sent, time),
        cached_tokens=cached,
    )


CLAUDE_CODE = Format(
    "claude-code",
    marks=(
        ("sessionId", "uuid", "type", "message.role"),
        ("parentUuid", "isSidechain"),
        ("type", "leafUuid"),
        ("type", "messageId", "snapshot"),
    ),
    unless=("input_length",),
    names=OWN_NAMES,
    global_ids=True,
    unpack=_requests,
)
