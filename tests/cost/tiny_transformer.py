"""A transformer that really runs, a token at a time, and counts what it multiplies and moves."""

from collections import Counter, defaultdict

import numpy as np

from kvreplay.cost.catalogue.layers import (
    Attention,
    CompressedAttention,
    DeltaNet,
    Dense,
    Kda,
    LatentAttention,
    Mamba,
    Mamba2,
)

VALUE_BYTES = 2


def softmax(scores):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


class TinyTransformer:
    """Counts by operator. `bytes` holds weights (once a step), KV and the residual stream."""

    def __init__(self, model):
        self.model = model
        self.layers = [layer for layer in model.stack for _ in range(layer.count)]
        self.random = np.random.default_rng(0)
        self.weights = {}
        self.caches = defaultdict(list)  # by layer and purpose
        self.states = {}
        self.history = {}
        self.length = 0

    def step(self, new):
        """Run `new` more tokens and sample from the last."""
        model = self.model
        self.flops, self.bytes, self.loaded = Counter(), Counter(), set()
        self.positions = range(self.length, self.length + new)
        x = self.random.normal(size=(new, model.hidden_size))
        for index, layer in enumerate(self.layers):
            self.layer = index
            for number, each in enumerate(layer.projections):
                inputs = np.resize(x, (new, each.inputs))
                self.project("other projections", inputs, each.outputs, number)
            x = normed(x + sum(MIXERS[type(mixer)](self, mixer, x) for mixer in layer.mixers))
            if layer.feed_forward:
                x = normed(x + self.feed_forward(layer.feed_forward, x))
        self.length += new
        return self.project("LM head", x[-1:], model.vocab_size)

    def multiply(self, name, a, b):
        product = a @ b
        self.flops[name] += 2 * product.size * a.shape[-1]
        return product

    def weight(self, name, inputs, outputs, which=None):
        key = name, self.layer, which
        if key not in self.weights:
            self.weights[key] = self.random.normal(size=(inputs, outputs)) / inputs**0.5
        if key not in self.loaded:
            self.loaded.add(key)
            self.move(name, self.weights[key])
        return self.weights[key]

    def project(self, name, x, outputs, which=None):
        return self.multiply(name, x, self.weight(name, x.shape[-1], outputs, which))

    def project_parts(self, name, x, *widths):
        """The block's first matrix, which reads the residual stream."""
        whole = self.project(name, self.move(name, x), sum(widths))
        return np.split(whole, np.cumsum(widths)[:-1], axis=1)

    def output(self, name, mixed):
        return self.move(name, self.project(name, np.array(mixed), self.model.hidden_size))

    def move(self, name, values):
        self.bytes[name] += np.size(values) * VALUE_BYTES
        return values

    def append(self, name, purpose, entries):
        """Writes to a cache, and returns all of it."""
        self.move(name if len(self.positions) > 1 else "KV write", entries)
        self.caches[self.layer, purpose].extend(entries)
        return np.array(self.caches[self.layer, purpose])

    def read(self, name, cache, seen):
        self.move(name, cache[sorted({int(row) for rows in seen for row in rows})])

    def visible(self, mixer, x, source):
        """The operator's name, and the tokens that each query sees."""
        window = mixer.window
        if mixer.indexer:
            return "sparse attention", self.select(mixer.indexer, x, source)
        if mixer.chunked:
            return "chunked attention", [np.arange(p - p % window, p + 1) for p in self.positions]
        if window:
            return "window attention", self.in_window(window)
        return "attention", [np.arange(p + 1) for p in self.positions]

    def in_window(self, window):
        return [np.arange(max(0, p + 1 - window), p + 1) for p in self.positions]

    def attention(self, mixer, x):
        groups, dim = mixer.kv_heads, mixer.head_dim
        key_width = 0 if mixer.reuses_kv else groups * dim
        value_width = 0 if mixer.reuses_kv or mixer.keys_are_values else groups * mixer.value_dim
        queries, gate, keys, values = self.project_parts(
            "QKV projection", x, mixer.heads * dim, gate_width(mixer), key_width, value_width
        )
        name, seen = self.visible(mixer, x, x)
        if mixer.reuses_kv:
            cache = np.array(self.caches[self.layer - 1, "kv"])
        else:
            cache = self.append(name, "kv", np.hstack([keys, values if value_width else keys]))
        self.read(name, cache, seen)
        outputs = []
        for query, rows in zip(queries, seen, strict=True):
            keys, values = (
                part.reshape(len(rows), groups, -1).transpose(1, 0, 2)
                for part in np.split(cache[rows], [groups * dim], axis=1)
            )
            scores = self.multiply(name, query.reshape(groups, -1, dim), keys.transpose(0, 2, 1))
            outputs.append(self.multiply(name, softmax(scores), values).ravel())
        return self.output("output projection", gated(np.array(outputs), gate))

    def latent_attention(self, mixer, x):
        plain_dim, rank = mixer.head_dim - mixer.rope_dim, mixer.kv_rank
        widths = mixer.query_rank, rank + mixer.rope_dim
        compressed, kv = self.project_parts("latent down", x, *widths)
        source = compressed if mixer.query_rank else x
        queries = self.project("query up", source, mixer.heads * mixer.head_dim)
        queries = queries.reshape(len(x), mixer.heads, 1, mixer.head_dim)
        name, seen = self.visible(mixer, x, source)
        cache = self.append(name, "kv", kv)
        self.read(name, cache, seen)
        up = self.weight("KV up", rank, mixer.heads * (plain_dim + mixer.value_dim))
        up = up.reshape(rank, mixer.heads, -1).transpose(1, 0, 2)
        outputs = []
        if len(x) == 1 or mixer.indexer:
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
            keys = np.concatenate([keys, np.tile(cache[:, rank:], (mixer.heads, 1, 1))], axis=-1)
            for query, rows in zip(queries, seen, strict=True):
                scores = self.multiply(name, query, keys[:, rows].transpose(0, 2, 1))
                outputs.append(self.multiply(name, softmax(scores), values[:, rows]).ravel())
        gate = self.project("output gate", x, gate_width(mixer))
        return self.output("output projection", gated(np.array(outputs), gate))

    def compressed_attention(self, mixer, x):
        dim, vectors = mixer.head_dim, 4 if mixer.overlaps else 2
        source, kv = self.project_parts("latent down", x, mixer.query_rank, dim)
        queries = self.project("query up", source, mixer.heads * dim).reshape(len(x), -1, dim)
        name = "window attention"
        parts = [(name, self.append(name, "kv", kv), self.in_window(mixer.window))]
        if mixer.ratio:
            name = "sparse attention" if mixer.indexer else "compressed attention"
            raw = self.project("compressor", x, vectors * dim)
            entries = self.pooled(name, raw, mixer.ratio, dim)
            seen = [np.arange((p + 1) // mixer.ratio) for p in self.positions]
            if mixer.indexer:
                seen = self.select(mixer.indexer, x, source, vectors, picks_entries=True)
            parts.append((name, entries, seen))
        for name, cache, seen in parts:
            self.read(name, cache, seen)
        outputs = []
        for offset, query in enumerate(queries):
            keys = [(name, cache[seen[offset]]) for name, cache, seen in parts]
            scores = [self.multiply(name, query, rows.T) for name, rows in keys]
            weights = np.split(softmax(np.hstack(scores)), [scores[0].shape[1]], axis=1)
            pairs = zip(keys, weights, strict=False)
            outputs.append(sum(self.multiply(name, w, rows) for (name, rows), w in pairs).ravel())
        groups = enumerate(np.split(np.array(outputs), mixer.output_groups, axis=1))
        mixed = [self.project("output groups", each, mixer.output_rank, n) for n, each in groups]
        return self.output("output projection", np.hstack(mixed))

    def pooled(self, name, raw, ratio, dim):
        """An entry for each whole group of tokens. Each token bears its share of the writing."""
        self.bytes[name if len(raw) > 1 else "KV write"] += len(raw) * dim * VALUE_BYTES / ratio
        tokens = self.caches[self.layer, name]
        tokens.extend(raw)
        whole = np.array(tokens[: len(tokens) // ratio * ratio])
        return whole.reshape(len(tokens) // ratio, ratio * raw.shape[1] // dim, dim).mean(1)

    def select(self, indexer, x, source, vectors=1, picks_entries=False):
        if indexer.reuses_choice:
            return self.chosen
        dim, ratio = indexer.head_dim, indexer.ratio
        queries = self.project("indexer queries", source, indexer.heads * dim)
        both = self.project("indexer keys", x, vectors * dim + indexer.heads * indexer.weighs_heads)
        keys = self.pooled("indexer", both[:, : vectors * dim], ratio, dim)
        self.move("indexer", keys)
        self.chosen = []
        for position, query, row in zip(self.positions, queries, both, strict=True):
            visible = keys[: (position + 1) // ratio]
            scores = np.maximum(self.multiply("indexer", query.reshape(-1, dim), visible.T), 0)
            scores = (scores * (row[vectors * dim :, None] if indexer.weighs_heads else 1)).sum(0)
            if not picks_entries:  # a key's tokens share its score, and those of no key come first
                scores = np.append(scores.repeat(ratio), [np.inf] * ((position + 1) % ratio))
            self.chosen.append(np.argsort(-scores)[: indexer.top_k])
        return self.chosen

    def recur(self, name, mixer, inputs, shape, update):
        """Convolves each token's inputs, and gives them to `update` with the state."""
        state = self.states.get(self.layer, np.zeros(shape))
        history = self.history.get(self.layer, np.zeros((mixer.conv_width - 1, inputs.shape[1])))
        self.bytes["recurrent state"] += 2 * (4 * state.size + VALUE_BYTES * history.size)
        outputs = []
        for row in inputs:
            taps = np.vstack([history, row])
            history = taps[1:]
            mixed = self.multiply(name, taps.T, np.ones((mixer.conv_width, 1))).ravel() / 4
            state, output = update(state / 2, mixed)
            outputs.append(output.ravel())
        self.states[self.layer], self.history[self.layer] = state, history
        return self.output(f"{name} out", outputs)

    def delta_rule(self, mixer, inputs, key_heads, shape):
        name, (heads, key_dim, _) = "linear attention", shape

        def update(state, mixed):
            query, key, value = np.split(mixed, [key_heads * key_dim, 2 * key_heads * key_dim])
            query, key = (
                each.reshape(key_heads, 1, -1).repeat(heads // key_heads, 0)
                for each in (query, key)
            )
            error = value.reshape(heads, 1, -1) - self.multiply(name, key, state)
            state = state + self.multiply(name, key.transpose(0, 2, 1), error) / 10
            return state, self.multiply(name, query, state)

        return self.recur(name, mixer, inputs, shape, update)

    def deltanet(self, mixer, x):
        heads, values = mixer.value_heads, mixer.value_heads * mixer.value_dim
        channels = 2 * mixer.key_heads * mixer.key_dim + values
        inputs, *_ = self.project_parts("linear attention in", x, channels, values, heads, heads)
        shape = heads, mixer.key_dim, mixer.value_dim
        return self.delta_rule(mixer, inputs, mixer.key_heads, shape)

    def kda(self, mixer, x):
        heads, dim = mixer.heads, mixer.head_dim
        widths = 3 * heads * dim, heads, dim, heads * dim if mixer.full_rank_gate else dim
        inputs, _, decay, gate = self.project_parts("linear attention in", x, *widths)
        self.project("linear attention gates", decay, heads * dim, "decay")
        if not mixer.full_rank_gate:
            self.project("linear attention gates", gate, heads * dim, "output")
        return self.delta_rule(mixer, inputs, heads, (heads, dim, dim))

    def scan(self, state, values, write, read):
        """All of a group's channels share what is written to the state and read from it."""
        groups = len(state)
        written = self.multiply(
            "Mamba", values.reshape(groups, -1, 1), write.reshape(groups, 1, -1)
        )
        state = state + written
        return state, self.multiply("Mamba", state, read.reshape(groups, -1, 1))

    def mamba(self, mixer, x):
        inputs, _ = self.project_parts("Mamba in", x, mixer.width, mixer.width)
        size, rank = mixer.state_size, mixer.step_rank

        def update(state, mixed):
            gates = self.project("Mamba gates", mixed[None], rank + 2 * size, "in")
            step, write, read = np.split(gates, [rank, rank + size], axis=1)
            step = np.tanh(self.project("Mamba gates", step, mixer.width, "step"))
            return self.scan(state, mixed * step, write, read)

        return self.recur("Mamba", mixer, inputs, (1, mixer.width, size), update)

    def mamba2(self, mixer, x):
        width, shared = mixer.heads * mixer.head_dim, mixer.groups * mixer.state_size
        inputs, *_ = self.project_parts("Mamba in", x, width + 2 * shared, width, mixer.heads)

        def update(state, mixed):
            return self.scan(state, *np.split(mixed, [width, width + shared]))

        shape = mixer.groups, width // mixer.groups, mixer.state_size
        return self.recur("Mamba", mixer, inputs, shape, update)

    def block(self, part, up, down, x, width, which=None):
        inner = self.project(up, x, (2 if part.gated else 1) * width, (which, "up"))
        inner = gated(*np.split(inner, 2, axis=1)) if part.gated else np.tanh(inner)
        return self.project(down, inner, x.shape[1], which)

    def feed_forward(self, part, x):
        if isinstance(part, Dense):
            x = self.move("dense FFN up", x)
            y = self.block(part, "dense FFN up", "dense FFN down", x, part.width)
            return self.move("dense FFN down", y)
        name = "routed experts"
        self.move(name, x)
        inputs = self.project("experts' latent down", x, part.latent) if part.latent else x
        y = np.zeros_like(inputs)
        for token, scores in enumerate(self.project("router", x, part.count)):
            for expert in np.argsort(-scores)[: part.active]:
                y[token] += self.block(part, name, name, inputs[[token]], part.width, expert)[0]
        if part.latent:
            y = self.project("experts' latent up", y, x.shape[1])
        if width := part.shared_width:
            y += self.block(part, "shared experts up", "shared experts down", x, width)
        return self.move(name, y)


MIXERS = {
    Attention: TinyTransformer.attention,
    LatentAttention: TinyTransformer.latent_attention,
    CompressedAttention: TinyTransformer.compressed_attention,
    DeltaNet: TinyTransformer.deltanet,
    Kda: TinyTransformer.kda,
    Mamba: TinyTransformer.mamba,
    Mamba2: TinyTransformer.mamba2,
}


def normed(x):
    return x / np.linalg.norm(x, axis=1, keepdims=True)


def gate_width(mixer):
    return {"none": 0, "head": mixer.heads, "value": mixer.heads * mixer.value_dim}[mixer.gate]


def gated(values, gate):
    if gate.size == 0:
        return values
    return values * np.tanh(gate).repeat(values.shape[1] // gate.shape[1], axis=1)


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
