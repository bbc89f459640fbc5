import json

import msgspec
import openai
import polars as pl
import pytest
import zmq

import kvreplay
from live.served import CHAT, COMPLETIONS, MODEL, Served, answer, cached, served, tokens


@pytest.fixture(scope="module")
def server():
    with served("--gpus", 2, "--speedup", 10) as running:
        yield running


def user(text):
    return {"role": "user", "content": text}


@pytest.mark.filterwarnings("ignore:deprecated")  # completions
def test_the_official_client_chats_and_completes(server):
    with openai.OpenAI(base_url=f"http://127.0.0.1:{server.ports[-1]}/v1", api_key="-") as client:
        assert [each.id for each in client.models.list()] == [MODEL]
        chat = {"model": MODEL, "messages": [user("abcdefg")], "max_completion_tokens": 3}
        whole = client.chat.completions.create(**chat)
        usage = {"include_usage": True}
        *chunks, last = client.chat.completions.create(**chat, stream=True, stream_options=usage)
        text = client.completions.create(model=MODEL, prompt="abcde")
        pieces = list(client.completions.create(model=MODEL, prompt="abcde", stream=True))
    assert whole.choices[0].message.content == " the the the"
    assert [each.choices[0].delta.content for each in chunks] == [" the"] * 3
    assert [each.choices[0].finish_reason for each in chunks] == [None, None, "length"]
    assert last.usage == whole.usage
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (8, 3)  # 31 bytes
    assert (text.usage.prompt_tokens, text.usage.completion_tokens, len(pieces)) == (2, 16, 16)


def test_each_replica_has_its_own_cache_and_a_salt_shares_nothing(server):
    calls = [(0, {}), (0, {}), (1, {}), (0, {"cache_salt": "a"}), (0, {"cache_salt": "a"})]
    replies = [server.call(at, COMPLETIONS, tokens(1000, 100, **more))[1] for at, more in calls]
    assert list(map(cached, replies)) == [0, 96, 0, 0, 96]


@pytest.mark.parametrize("length", range(37, 43))  # one of them ends its prompt with a block
def test_a_next_turn_hits_the_reply(server, length):
    first = {"messages": [user(f"{length}".ljust(length, "x"))], "max_tokens": 100}
    reply = server.call(0, CHAT, first)[1]
    messages = [*first["messages"], reply["choices"][0]["message"], user("and?")]
    second = server.call(0, CHAT, first | {"messages": messages})[1]
    assert cached(second) == (reply["usage"]["total_tokens"] - 1) // 16 * 16


def test_a_chat_without_a_limit_has_a_seeded_length(server):
    replies = [server.call(0, CHAT, {"messages": [user(text)]})[1] for text in "aab"]
    one, again, other = (each["usage"]["completion_tokens"] for each in replies)
    assert one == again != other
    assert replies[0]["choices"][0]["finish_reason"] == "stop"


def test_several_prompts_and_choices(server):
    reply = server.call(0, COMPLETIONS, {"prompt": [[1, 2], [3]], "n": 2, "max_tokens": 5})[1]
    assert [(e["index"], e["text"]) for e in reply["choices"]] == list(enumerate([" the" * 5] * 4))
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (3, 20)


def test_what_routers_ask(server):
    assert server.call(1, "/health") == (200, "")
    assert server.call(1, "/get_load") == (200, {"load": 0})
    assert server.call(1, "/get_server_info")[1]["kv_block_size"] == 16
    assert server.call(1, f"{COMPLETIONS}/render", tokens(5, 2))[1] == [{"token_ids": [5, 6]}]
    rendered = server.call(1, f"{CHAT}/render", {"messages": [user("abcdefg")]})[1]["token_ids"]
    text = b"".join(each.to_bytes(4, "little") for each in rendered)
    assert text == b"<|user|>\nabcdefg\n<|assistant|>\n "


PICTURE = [{"type": "image_url", "image_url": {"url": "data:,"}}]


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        (CHAT, b"{", 400, "not a valid request"),
        (CHAT, b"[" * 100_000, 400, "not a valid request"),
        (CHAT, b'{"messages": "\xff"}', 400, "not a valid request"),
        (CHAT, {}, 400, "`messages` is required"),
        (CHAT, {"messages": [{"content": "a"}]}, 400, "needs a `role`"),
        (CHAT, {"messages": [user(PICTURE)]}, 400, "Only text"),
        (COMPLETIONS, {"prompt": ""}, 400, "cannot be empty"),
        (COMPLETIONS, {"prompt": [-1]}, 400, "token ids"),
        (COMPLETIONS, tokens(0, 1, 0), 400, "max_tokens"),
        (COMPLETIONS, tokens(0, 1, model="other"), 404, "The model `other` does not exist."),
        (COMPLETIONS, tokens(0, 2, 131_071), 400, "maximum context length is 131072 tokens"),
        (COMPLETIONS, tokens(0, 1, bootstrap_room=1), 400, "--layout such as 1p1d"),
        (COMPLETIONS, tokens(0, 1, data_parallel_rank=1), 400, "must be below 1"),
        (COMPLETIONS, None, 405, "Method Not Allowed"),
        ("/v1/embeddings", {}, 404, "Not Found"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_requests_get_the_engines_errors(server, path, body, status, words):
    found, reply = server.call(0, path, body)
    assert found == reply["error"]["code"] == status
    assert words in reply["error"]["message"]


def test_a_body_that_is_too_large(server):
    assert server.call(0, CHAT, b" " * (2**25 + 1))[1]["error"]["code"] == 413


@pytest.mark.parametrize("streams", [False, True])
def test_a_client_that_leaves_aborts_its_request(server, streams):
    before = server.metrics(1)["vllm:request_success_total:abort"]
    connection = server.send(1, COMPLETIONS, tokens(0, 10, 100_000, stream=streams))
    assert server.until(1, "vllm:num_requests_running", 1)
    connection.close()
    assert server.until(1, "vllm:request_success_total:abort", before + 1)
    assert server.metrics(1)["vllm:kv_cache_usage_perc"] == 0


def test_kv_events_reach_a_subscriber(server):
    source = server.call(1, "/kv_event_sources")[1]["0"]
    with zmq.Context() as context, context.socket(zmq.SUB) as socket:
        socket.connect(source["endpoint"])
        socket.subscribe(source["topic"])
        for start in range(10**6, 2 * 10**6, 100):  # until the subscription has arrived
            server.call(1, COMPLETIONS, tokens(start, 40))
            if socket.poll(50):
                break
        topic, number, batch = socket.recv_multipart()
    _, (event,), rank = msgspec.msgpack.decode(batch)
    assert (topic, len(number), rank) == (f"kv@replica-1@{MODEL}".encode(), 8, 0)
    assert (event["type"], event["parent_block_hash"]) == ("BlockStored", None)
    assert event["token_ids"] == list(range(start, start + 32))


def test_it_reports_what_it_served_and_run_repeats_it(tmp_path):
    with served("--gpus", 2, "--speedup", 10, "--out", tmp_path, "--json") as server:
        bodies = [{"prompt": "secret " * (200 + 99 * n), "max_tokens": 9 + n} for n in range(6)]
        replies = [answer(each)[1] for each in [server.send(-1, COMPLETIONS, b) for b in bodies]]
        totals = [server.metrics(replica) for replica in (0, 1)]
        summary = json.loads(server.stop()[0])
        assert server.process.returncode == 0
    assert sum(each["vllm:generation_tokens_total"] for each in totals) == sum(range(9, 15))
    hits = sum(each["vllm:prefix_cache_hits_total"] for each in totals)
    saved = pl.read_parquet(tmp_path / "latencies.parquet")
    assert hits == sum(map(cached, replies)) == saved["hit_tokens"].sum()
    assert summary["trace"]["requests"] == 6
    again = kvreplay.run(tmp_path / "served.parquet", model=MODEL, gpus=2, layout="colocated")
    assert again.latencies["colocated"]["e2e_ms"].to_list() == saved["e2e_ms"].to_list()
    assert not [path for path in tmp_path.iterdir() if b"secr" in path.read_bytes()]


def test_stopping_ends_a_stream_with_an_error():
    with served("--gpus", 1, "--json") as server:
        connection = server.send(0, COMPLETIONS, tokens(0, 10, 50_000, stream=True))
        assert server.until(0, "vllm:num_requests_running", 1)
        summary = json.loads(server.stop()[0])
        assert answer(connection)[1][-1]["error"]["code"] == 503
    assert summary["trace"]["output_tokens"] == 50_000


def test_a_failed_replica_is_down_and_the_front_door_goes_on():
    with served("--gpus", 2, "--speedup", 10, "--fail", "2s:0") as server:
        direct = server.send(0, COMPLETIONS, tokens(0, 10, 2000))
        routed = [server.send(-1, COMPLETIONS, tokens(n, 10, 600)) for n in range(4)]
        assert answer(direct)[0] == server.call(0, "/health")[0] == 503
        assert [answer(each)[1]["choices"][0]["text"] for each in routed] == [" the" * 600] * 4


def test_a_tokenizer_and_its_chat_template(tmp_path):
    words = ["?", "<s>", "the", "user", "assistant", "hello", "there"]
    single = [
        {"SpecialToken": {"id": "<s>", "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    ]
    start = {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}}
    definition = {
        "version": "1.0",
        "added_tokens": [],
        "model": {
            "type": "WordLevel",
            "vocab": {w: n for n, w in enumerate(words)},
            "unk_token": "?",
        },
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": start,
        },
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(definition))
    template = (
        "{{ bos_token }} {% for m in messages %}{% if m.role == 'system' %}"
        "{{ raise_exception('no system') }}{% endif %}{{ m.role }} {{ m.content }} {% endfor %}"
        "{% if add_generation_prompt %}assistant{% endif %}"
    )
    config = {"chat_template": template, "bos_token": {"content": "<s>"}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    parts = [{"type": "text", "text": text} for text in ("hello", "there")]
    with served("--gpus", 1, "--tokenizer", tmp_path) as server:
        chat = server.call(0, f"{CHAT}/render", {"messages": [user(parts)]})[1]
        text = server.call(0, f"{COMPLETIONS}/render", {"prompt": "hello"})[1]
        refused = server.call(0, CHAT, {"messages": [{"role": "system", "content": "a"}]})[1]
    assert (chat, text) == ({"token_ids": [1, 3, 5, 6, 4]}, [{"token_ids": [1, 5]}])
    assert "no system" in refused["error"]["message"]


def test_a_port_in_use_is_named(server):
    other = Served("--port", server.ports[0])
    other.process.communicate()
    assert f"cannot listen on 127.0.0.1, port {server.ports[0]}" in other.banner
