"""A small file in every format, and the options that it needs."""

import io
import json

import pyarrow as pa
import pyarrow.parquet as pq

from traces.helpers import lines, row

MOONCAKE = [
    row(1100, [0, 1, 2], 0, 10),
    row(600, [0, 3], 250, 0),
    row(1700, [0, 1, 4, 5], 1500, 30),
    row(2048, [0, 1, 4, 6], 4000, 7),
]
AZURE = (
    "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:17:05.0030000,4808,10\n"
    "2023-11-16 18:17:05.0070000,3180,8\n2023-11-16 18:17:06,110,27\n"
)


def parquet(table, **settings):
    file = io.BytesIO()
    pq.write_table(
        pa.Table.from_pylist(table) if isinstance(table, list) else table, file, **settings
    )
    return file.getvalue()


def weka(requests, scope="local"):
    return {"id": "a", "block_size": 64, "hash_id_scope": scope, "requests": requests}


def turn(t, tokens=130, ids=(1, 2), **more):
    return {"t": t, "type": "n", "in": tokens, "out": 5, "hash_ids": list(ids)} | more


def subagent(t, requests):
    return {"t": t, "type": "subagent", "requests": requests}


def dynamo(received_ms, tokens, hashes, session="s", total_ms=100.0):
    replay = {"trace_block_size": 16, "input_length": tokens, "input_sequence_hashes": hashes}
    request = {"request_received_ms": received_ms, "input_tokens": tokens, "output_tokens": 3}
    request |= {"total_time_ms": total_ms, "replay": replay}
    event = {"event_type": "request_end", "agent_context": {"session_id": session}}
    return {"timestamp": 1, "event": event | {"request": request}}


def chat(*contents):
    roles = ("user", "assistant")
    return [{"role": roles[i % 2], "content": content} for i, content in enumerate(contents)]


def baseten(ms, tokens, hashes):
    fields = {"timestamp_start_unix_ms": ms, "input_tokens": tokens, "output_tokens": 0}
    return fields | {"total_hashes": hashes, "block_size": 32, "prompt": "a secret"}


def at(seconds):
    return f"2026-06-01T08:{seconds // 60:02}:{seconds % 60:02}Z"


def claude(seconds, reply=None, usage=(0, 0, 0, 0), session="s", **more):
    names = ("input", "cache_creation_input", "cache_read_input", "output")
    message = {"role": "assistant" if reply else "user", "id": reply, "model": "m"}
    message["usage"] = {f"{name}_tokens": n for name, n in zip(names, usage, strict=True)}
    line = {"type": message["role"], "sessionId": session, "uuid": "u", "timestamp": at(seconds)}
    return line | {"message": message} | more


def codex(seconds, kind, **payload):
    return {"timestamp": at(seconds), "type": kind, "payload": payload}


def codex_count(seconds, tokens, total):
    last = {"input_tokens": tokens, "cached_input_tokens": tokens // 2, "output_tokens": 9}
    info = {"last_token_usage": last, "total_token_usage": last | {"input_tokens": total}}
    return codex(seconds, "event_msg", type="token_count", info=info)


def sglang_facts(second, tokens, **more):
    facts = {"prompt_tokens": tokens, "completion_tokens": 2, "e2e_latency": 0.5}
    return facts | {"request_received_ts": 1.8e9 + second} | more


def aiperf_record(second, session, tokens, **more):
    metrics = {"input_sequence_length": tokens, "output_sequence_length": 5}
    metrics = {name: {"value": value, "unit": "tokens"} for name, value in metrics.items()}
    metrics["time_to_first_token"] = {"value": 38.5, "unit": "ms"}
    start_ns = (1_800_000_000 + second) * 10**9
    times = {"request_start_ns": start_ns, "request_end_ns": start_ns + 10**9}
    return {"metadata": times | {"x_correlation_id": session}, "metrics": metrics} | more


def span(second, attributes):
    attributes = {f"gen_ai.{name}": value for name, value in attributes.items()}
    times = {"start_time": at(second), "end_time": at(second + 2)}
    return {"span_id": "a", "attributes": attributes} | times


def litellm(second, tokens, **more):
    times = {"startTime": 1.8e9 + second, "endTime": 1.8e9 + second + 2}
    counts = {"prompt_tokens": tokens, "completion_tokens": 7}
    return {"call_type": "acompletion", "messages": "{}"} | times | counts | more


def bedrock(second, new, read, written, **more):
    counts = {"inputTokenCount": new, "cacheReadInputTokenCount": read}
    record = {"timestamp": at(second), "requestId": f"r{second}", "operation": "Converse"}
    record |= {"modelId": "m", "input": counts | {"cacheWriteInputTokenCount": written}}
    return record | {"output": {"outputTokenCount": 20}, "schemaType": "ModelInvocationLog"} | more


def langfuse(second, usage, kind="GENERATION", **more):
    times = {"startTime": at(second), "endTime": at(second + 2)}
    record = {"id": f"o{second}", "traceId": "t", "type": kind, "level": "DEFAULT"}
    return record | times | {"usageDetails": usage} | more


def gemini(second, name, tokens=None, **more):
    message = {"id": name, "timestamp": at(second), "type": "user" if name[0] == "u" else "gemini"}
    names = ("input", "output", "thoughts", "tool")
    counts = tokens and dict(zip(names, tokens, strict=True)) | {"total": sum(tokens)}
    return message | {"tokens": counts} | more


def pi(second, usage=None, **more):
    counts = usage and dict(zip(("input", "cacheRead", "cacheWrite", "output"), usage, strict=True))
    message = {"role": "assistant", "usage": counts} if usage else {"role": "user"}
    return {"type": "message", "parentId": "p", "timestamp": at(second), "message": message | more}


def atif(*steps, **more):
    return {"schema_version": "ATIF-v1.7", "steps": list(steps)} | more


def step(second, tokens=None, **more):
    metrics = {"metrics": {"prompt_tokens": tokens, "completion_tokens": 6}} if tokens else {}
    return {"timestamp": at(second), "source": "agent" if tokens else "user"} | metrics | more


def agentic(name, tokens, **more):
    lengths = {"input_length": tokens, "output_length": 4, "hash_ids": list(range(tokens // 512))}
    return {"request_id": name} | lengths | more


BLIS = (
    "request_id,session_id,round_index,prefix_group,prefix_length,input_tokens,output_tokens,"
    "server_input_tokens,arrival_time_us,send_time_us,first_chunk_time_us,last_chunk_time_us,status\n"
    "0,,0,docs,640,50,5,0,0,1790000000000000,1790000000090000,1790000000700000,ok\n"
    "1,,0,,0,70,6,72,1500000,1790000001500000,0,1790000001900000,ok\n"
    "2,,0,docs,640,30,7,0,4000000,1790000004000000,1790000004050000,1790000004500000,ok\n"
)
EPOCH_MS = 1_800_000_000_000
SECRET = "a secret that is long enough to fill several blocks of sixteen tokens. " * 4
SAMPLES = {
    "mooncake": lines(MOONCAKE),
    "bailian": lines(
        [
            row(32, [1, 2], 0.5, chat_id=7, parent_chat_id=-1, type="text", turn=1),
            row(40, [1, 9, 3], 0.75, chat_id=8, parent_chat_id=-1, type="text", turn=1),
            row(64, [1, 2, 3, 4], 9.25, chat_id=9, parent_chat_id=7, type="text", turn=2),
        ]
    ),
    "weka": lines(
        [
            weka([turn(0), subagent(10, [turn(0, 70, [8]), turn(12, 140, [8, 9], think_time=2)])]),
            weka([turn(0), turn(30, 200, [1, 2, 3], think_time=4.5)]),
        ]
    ),
    "dynamo": lines(
        [
            dynamo(EPOCH_MS + 900, 40, [2**64 - 1, 5, 7]),
            {"timestamp": 2, "event": {"event_type": "tool_start"}},
            dynamo(EPOCH_MS, 20, [2**64 - 1, 6]),
        ]
    ),
    "aiperf": lines(
        [
            row(600, [1, 2], 0, session_id="a"),
            {"session_id": "a", "delay": 500, "input_length": 1100, "output_length": 2}
            | {"hash_ids": [1, 3, 4]},
        ]
    ),
    "aiperf-turns": lines(
        [
            row(32, [1, 2], 0, 16, session_id="a", block_size=16, turns_are_new_tokens=True),
            {"session_id": "a", "delay": 500, "input_length": 16, "output_length": 2}
            | {"hash_ids": [3], "block_size": 16, "turns_are_new_tokens": True},
        ]
    ),
    "recording": lines(
        [
            row(40, [1, 2], EPOCH_MS, 9, kvreplay_record=2, block_size=16, key="0a1b2c3d"),
            row(50, [1, 3, 4], EPOCH_MS + 900, 7, kvreplay_record=2, block_size=16, key="0a1b2c3d"),
        ]
    ),
    "baseten": parquet([baseten(EPOCH_MS, 70, [1, 2]), baseten(EPOCH_MS + 5, 100, [1, 2, 3])]),
    "azure": AZURE,
    "vidur": "arrived_at,num_prefill_tokens,num_decode_tokens\n0.0,4808,10\n0.004,3180,8\n"
    "0.997,110,27\n",
    "burstgpt": "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
    "5,ChatGPT,472,18,490,Conversation log\n45,ChatGPT,1087,136,1223,API log\n",
    "tokens": lines(
        {"arrival_time_ns": i * 10**6, "input_tok_ids": list(range(40 + i)), "output_toks": 3}
        for i in range(3)
    ),
    "lmcache": lines(
        {
            "timestamp": str(EPOCH_MS * 1000 + i),
            "input": SECRET * i,
            "output": "ok",
            "session_id": "s",
        }
        for i in (2, 1)
    ),
    "openai": lines(
        {"custom_id": str(len(messages)), "body": {"messages": messages, "max_tokens": 900}}
        for messages in (chat(SECRET), chat(SECRET, "yes", "and?"))
    ),
    "sglang": lines(
        {"request_parameters": json.dumps({"input_ids": list(range(n))})} | sglang_facts(n, n)
        for n in (40, 50)
    ),
    "claude-code": lines(
        [claude(0), claude(5, "a", (2, 98, 0, 7)), claude(9), claude(12, "b", (2, 50, 98, 7))]
    ),
    "codex": lines([codex_count(5, 100, 100), codex_count(9, 150, 250)]),
    "aiperf-export": lines([aiperf_record(0, "a", 100), aiperf_record(3, "b", 90)]),
    "otel": lines(
        span(n, {"usage.input_tokens": 40 + n, "usage.output_tokens": 3}) for n in (0, 4)
    ),
    "litellm": lines([litellm(0, 100), litellm(0.25, 90)]),
    "lmcache-hashes": lines(
        {"timestamp": 1.8e9 + n, "chunk_size": 256, "seq_len": 600, "chunk_hashes": ["0x1", hex(n)]}
        for n in (2, 3)
    ),
    "llmservingsim": lines(
        {
            "arrival_time_ns": start,
            "sub_requests": [
                {"input_toks": n, "output_toks": 4, "tool_duration_ns": n * 10**6} for n in (50, 70)
            ],
        }
        for start in (0, 10**9)
    ),
    "ragpulse": lines(
        row(3000 + n, {"passages_ids": [n]}, str(n), session_id="a") for n in (5, 45)
    ),
    "bedrock": lines([bedrock(0, 3, 0, 500), bedrock(9, 4, 500, 96)]),
    "langfuse": lines(
        [
            langfuse(0, {"input": 100, "output": 10, "total": 110}),
            langfuse(3, {"input": 100, "output": 10, "total": 110}, "AGENT"),
            langfuse(7, {"input": 60, "input_cached_tokens": 96, "output": 15, "total": 171}),
        ]
    ),
    "gemini-cli": lines(
        [
            {"sessionId": "s", "projectHash": "h"},
            *(gemini(0, "u0"), gemini(3, "g0", (700, 20, 30, 0))),
            *(gemini(10, "u1"), gemini(14, "g1", (800, 5, 45, 100))),
        ]
    ),
    "pi": lines(
        [
            {"type": "session", "id": "s", "timestamp": at(0), "cwd": "/"},
            *(pi(1), pi(4, (2, 0, 298, 9)), pi(8), pi(9, (3, 298, 99, 11))),
        ]
    ),
    "atif": json.dumps(atif(step(0), step(3, 200), step(20), step(24, 260))),
    "dynamo-agentic": lines(
        [
            agentic("a", 1024, timestamp=0, session_id="s", prefix_reset=True),
            agentic("b", 1536, wait_for=["a"], session_id="s", delay=200, tool_wait_ms=4000),
        ]
    ),
    "blis": BLIS,
    "aibrix": lines(
        {"timestamp": ms, "requests": [{"prompt": SECRET, "prompt_length": n, "output_length": 8}]}
        for ms, n in ((40, 60), (2540, 61))
    ),
    "multi-round-qa": "prompt_tokens,generation_tokens,ttft,user_id,question_id,launch_time,"
    "finish_time\n800,70,0.25,1,1,1790000000.0,1790000002.0\n900,30,0.125,1,2,1790000005.5,1790000007\n",
    "aiperf-payload": lines(
        {"timestamp": ms, "output_length": 9, "payload": {"messages": chat(SECRET + str(ms))}}
        for ms in (0, 4500)
    ),
    "swe-agent": json.dumps({"trajectory": [], "history": chat(SECRET, "yes", "and?", "no")}),
    "messages": json.dumps(chat(SECRET, "yes", "and?", "no")),
    "text": lines({"timestamp": at(n), "input": SECRET * n, "output": "fine"} for n in (1, 2)),
    "usage": "timestamp,input_tokens,cache_creation_input_tokens,cache_read_input_tokens,"
    f"output_tokens\n{at(0)},7,300,0,11\n{at(16)},5,60,300,13\n",
    "sharegpt": lines(
        [{"conversations": [{"from": who, "value": SECRET} for who in ("human", "gpt") * 2]}]
    ),
}
SAMPLES = {name: text.encode() if isinstance(text, str) else text for name, text in SAMPLES.items()}
PRETTY = json.dumps(MOONCAKE, indent=2).encode()
