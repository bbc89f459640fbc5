"""A transformer that really runs, a token at a time, and counts what it multiplies and moves."""

from collections import Counter

import numpy as np

VALUE_BYTES = 2


def softmax(scores):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


class TinyTransformer:
    """Counts by operator. `bytes` holds weights (once a step), KV and the residual stream."""

    def __init__(self, model):
        self.model = model
        self.random = np.random.default_rng(0)
        self.weights = {}
        self.kv = [[] for _ in range(model.layers)]
        self.index_keys = [[] for _ in range(model.layers)]
        self.states = {}
        self.history = {}
        self.length = 0

    def step(self, new):
        """Run `new` more tokens and sample from the last."""
        model = self.model
        self.flops, self.bytes, self.loaded, self.picked = Counter(), Counter(), set(), set()
        x = self.random.normal(size=(new, model.hidden_size))
        for layer in range(model.layers):
            if layer >= model.attention_layers:
                x = x + self.linear_attention(layer, x)
            else:
                x = x + (self.latent_attention if model.latent else self.attention)(layer, x)
            x = x + self.feed_forward(layer, x / np.linalg.norm(x, axis=1, keepdims=True))
            x = x / np.linalg.norm(x, axis=1, keepdims=True)
        self.length += new
        return self.project("LM head", None, x[-1:], model.vocab_size)

    def multiply(self, name, a, b):
        product = a @ b
        self.flops[name] += 2 * product.size * a.shape[-1]
        return product

    def weight(self, name, key, inputs, outputs):
        if (name, key) not in self.weights:
            self.weights[name, key] = self.random.normal(size=(inputs, outputs)) / inputs**0.5
        if (name, key) not in self.loaded:
            self.loaded.add((name, key))
            self.move(name, self.weights[name, key])
        return self.weights[name, key]

    def project(self, name, key, x, outputs):
        return self.multiply(name, x, self.weight(name, key, x.shape[-1], outputs))

    def move(self, name, values):
        self.bytes[name] += np.size(values) * VALUE_BYTES
        return values

    def visible(self, layer, position):
        window = self.model.window
        if layer >= self.model.window_layers:
            return "attention", range(position + 1)
        if window.chunked:
            return "chunked attention", range(position - position % window.tokens, position + 1)
        return "window attention", range(max(0, position + 1 - window.tokens), position + 1)

    def attention(self, layer, x):
        model = self.model
        width = model.heads * model.head_dim
        gates = width if model.gated_attention else 0
        x = self.move("QKV projection", x)
        qkv = self.project(
            "QKV projection", layer, x, width + gates + 2 * model.kv_heads * model.head_dim
        )
        queries, gate, kv = np.split(qkv, [width, width + gates], axis=1)
        self.kv[layer].extend(kv.reshape(len(x), 2, model.kv_heads, model.head_dim))
        outputs, read = [], set()
        for offset, query in enumerate(queries):
            name, seen = self.visible(layer, self.length + offset)
            read.update(seen)
            keys, values = np.array([self.kv[layer][i] for i in seen]).transpose(1, 2, 0, 3)
            query = query.reshape(model.kv_heads, -1, model.head_dim)
            scores = self.multiply(name, query, keys.transpose(0, 2, 1))
            outputs.append(self.multiply(name, softmax(scores), values).ravel())
        self.move(name, [self.kv[layer][i] for i in read])
        self.move(name if len(x) > 1 else "KV write", kv)
        mixed = np.array(outputs) * (np.tanh(gate) if gates else 1)
        return self.output("output projection", layer, mixed)

    def output(self, name, layer, mixed):
        return self.move(name, self.project(name, layer, mixed, self.model.hidden_size))

    def latent_attention(self, layer, x):
        model, latent = self.model, self.model.latent
        plain_dim, rank = model.head_dim - latent.rope_dim, latent.kv_rank
        x = self.move("latent down", x)
        down = self.project("latent down", layer, x, latent.query_rank + rank + latent.rope_dim)
        compressed, kv = np.split(down, [latent.query_rank], axis=1)
        source = compressed if latent.query_rank else x
        queries = self.project("query up", layer, source, model.heads * model.head_dim)
        queries = queries.reshape(len(x), model.heads, 1, model.head_dim)
        self.kv[layer].extend(kv)
        cache = np.array(self.kv[layer])
        up = self.weight("KV up", layer, rank, model.heads * (plain_dim + latent.value_dim))
        up = up.reshape(rank, model.heads, -1).transpose(1, 0, 2)
        name = "sparse attention" if model.indexer else "attention"
        seen = [np.arange(self.length + i + 1) for i in range(len(x))]
        if model.indexer:
            seen = self.select(layer, x, source)
        else:
            self.move(name, cache)
            self.move(name if len(x) > 1 else "KV write", kv)
        outputs = []
        if len(x) == 1 or model.indexer:
            for query, rows in zip(queries, seen, strict=True):
                key_up = up[..., :plain_dim].transpose(0, 2, 1)
                absorbed = self.multiply("KV up", query[..., :plain_dim], key_up)
                query = np.concatenate([absorbed, query[..., plain_dim:]], axis=-1)
                weights = softmax(self.multiply(name, query, cache[rows].T))
                mixed = self.multiply(name, weights, cache[rows, :rank])
                outputs.append(self.multiply("KV up", mixed, up[..., plain_dim:]).ravel())
        else:
            old = self.multiply(name, cache[: self.length, :rank], up)
            fresh = self.multiply("KV up", cache[self.length :, :rank], up)
            keys, values = np.split(np.concatenate([old, fresh], axis=1), [plain_dim], axis=-1)
            keys = np.concatenate([keys, np.tile(cache[:, rank:], (model.heads, 1, 1))], axis=-1)
            for query, rows in zip(queries, seen, strict=True):
                scores = self.multiply(name, query, keys[:, rows].transpose(0, 2, 1))
                outputs.append(self.multiply(name, softmax(scores), values[:, rows]).ravel())
        return self.output("output projection", layer, np.array(outputs))

    def select(self, layer, x, source):
        indexer = self.model.indexer
        queries = self.project("indexer queries", layer, source, indexer.heads * indexer.head_dim)
        both = self.project("indexer keys", layer, x, indexer.head_dim + indexer.heads)
        self.index_keys[layer].extend(both[:, : indexer.head_dim])
        chosen = []
        for offset, query in enumerate(queries.reshape(len(x), indexer.heads, -1)):
            keys = np.array(self.index_keys[layer][: self.length + offset + 1])
            scores = np.maximum(self.multiply("indexer", query, keys.T), 0)
            scores = (scores * both[offset, indexer.head_dim :, None]).sum(0)
            chosen.append(np.argsort(-scores)[: indexer.top_k])
        return chosen

    def linear_attention(self, layer, x):
        shape, name = self.model.recurrent, "linear attention"
        keys_width, values_width = (
            shape.key_heads * shape.key_dim,
            shape.value_heads * shape.value_dim,
        )
        channels = 2 * keys_width + values_width
        x = self.move(f"{name} in", x)
        inputs = self.project(
            f"{name} in", layer, x, channels + values_width + 2 * shape.value_heads
        )
        state = self.states.get(
            layer, np.zeros((shape.value_heads, shape.key_dim, shape.value_dim))
        )
        history = self.history.get(layer, np.zeros((shape.conv_width - 1, channels)))
        self.bytes["recurrent state"] += 2 * (4 * state.size + VALUE_BYTES * history.size)
        outputs = []
        for row in inputs:
            taps = np.vstack([history, row[:channels]])
            history = taps[1:]
            mixed = self.multiply(name, taps.T, np.ones((shape.conv_width, 1))).ravel() / 4
            query, key, value = np.split(mixed, [keys_width, 2 * keys_width])
            query, key = (
                v.reshape(shape.key_heads, 1, -1).repeat(shape.value_heads // shape.key_heads, 0)
                for v in (query, key)
            )
            error = value.reshape(shape.value_heads, 1, -1) - self.multiply(name, key, state)
            state = state / 2 + self.multiply(name, key.transpose(0, 2, 1), error) / 10
            outputs.append(self.multiply(name, query, state).ravel())
        self.states[layer], self.history[layer] = state, history
        return self.output(f"{name} out", layer, np.array(outputs))

    def gated(self, up, down, key, x, width):
        gate, value = np.split(self.project(up, (key, "up"), x, 2 * width), 2, axis=1)
        return self.project(down, key, np.tanh(gate) * value, self.model.hidden_size)

    def feed_forward(self, layer, x):
        model, experts = self.model, self.model.experts
        if layer < model.dense_layers:
            x = self.move("dense FFN up", x)
            y = self.gated("dense FFN up", "dense FFN down", layer, x, model.ffn_width)
            return self.move("dense FFN down", y)
        name = "routed experts"
        y = np.zeros_like(self.move(name, x))
        for token, scores in enumerate(self.project("router", layer, x, experts.count)):
            for expert in np.argsort(-scores)[: experts.active]:
                y[token] += self.gated(name, name, (layer, expert), x[[token]], experts.width)[0]
        if width := experts.shared_width:
            y += self.gated("shared experts up", "shared experts down", layer, x, width)
        return self.move(name, y)


def ring_attention(queries, keys, values, ranks):
    """Causal attention of the last len(queries) positions, with tokens dealt round the ranks.

    Returns the output, the FLOPs, the KV bytes read, and the KV bytes sent.
    """
    cached = len(keys) - len(queries)
    held = [np.arange(rank, len(keys), ranks) for rank in range(ranks)]
    weighted, totals = np.zeros(queries.shape), np.zeros((*queries.shape[:2], 1))
    flops = read = sent = 0
    for turn in range(ranks):
        for rank, block in enumerate(held):
            block_bytes = (keys[block].size + values[block].size) * VALUE_BYTES
            read += block_bytes
            sent += block_bytes if turn < ranks - 1 else 0
            for index in range(rank, len(queries), ranks):
                seen = block[block <= cached + index]
                scores = np.exp(np.einsum("hd,khd->hk", queries[index], keys[seen]))
                weighted[index] += np.einsum("hk,khd->hd", scores, values[seen])
                totals[index] += scores.sum(1, keepdims=True)
                flops += 2 * 2 * scores.size * queries.shape[-1]
        held = held[1:] + held[:1]
    return weighted / totals, flops, read, sent
