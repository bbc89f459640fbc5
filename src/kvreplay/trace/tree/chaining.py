"""Turns each request's block ids into one node of a radix tree, and the tree into chains.

A block is (parent block, id), so ids that hash only a block's own content are safe. The tree has a
node for each unbranched run of blocks, and only a fork needs an entry in an index.
"""

# Compiled by mypyc.

from typing import Final

from librt.vecs import append, vec
from mypy_extensions import i32, i64

from kvreplay.arrays import Ints
from kvreplay.cache.vectors import as_narrow_array, as_narrow_vector, as_vector, filled
from kvreplay.errors import DataError

NONE: Final[i64] = -1
# In place of a position in `stored`: the node's ids count up from its first, as those of most
# published traces do, so they need no room.
COUNTING: Final = -1
LOW_HALF: Final = 0xFFFFFFFF
LARGEST_COUNTING_ID: Final = 1 << 62
MOST: Final = 2**31 - 1  # nodes, and ids that are stored
RECENT: Final = 16381  # a prime, as ids may go up in steps


class Chainer:
    """The tree so far. The root of id scope s is the pseudo-node -1 - s."""

    def __init__(self) -> None:
        self.parent = vec[i32]()
        self.first_id = vec[i64]()
        self.length = vec[i32]()
        self.stored_at = vec[i32]()
        self.requests = vec[i32]()  # that pass through it or end at it
        self.stored = vec[i64]()
        self.eldest_child = vec[i32]()
        self.capacity: i64 = 0  # in nodes
        # The other children. Where a trace numbers its blocks as they appear, each new child begins
        # with the highest id so far, so those are a sorted list that only grows at its end.
        self.rising = vec[i32]()
        self.highest_id: i64 = 0
        # The places in `rising` that were used lately, by id. Most prompts continue a recent one.
        self.recent = filled(RECENT, 0)
        # The rest, by open addressing. A slot is 0, or a hash above a node's number + 1.
        self.slots = vec[i64]([0] * 1024)
        self.used_slots: i64 = 0

    def add(self, block_ids: Ints, id_counts: Ints, id_scopes: Ints) -> Ints:
        """Add prompts whose ids lie end to end. Returns the node that ends each, or NONE."""
        ids, counts, scopes = as_vector(block_ids), as_vector(id_counts), as_vector(id_scopes)
        ends = vec[i32](capacity=len(counts))
        most_nodes = len(self.parent) + 2 * len(counts)  # a prompt adds two at most
        if max(most_nodes, len(self.stored) + len(ids)) > MOST:
            raise DataError(f"the trace passes the limit of {MOST:,} distinct blocks")
        if most_nodes > self.capacity:
            self._reserve(4 * len(self.parent) + 2 * len(counts))
        position: i64 = 0
        for row in range(len(counts)):
            stop = position + counts[row]
            node = self._add_prompt(ids, position, stop, -1 - scopes[row])
            ends = append(ends, i32(max(node, NONE)))
            position = stop
        return as_narrow_array(ends).copy()

    def _reserve(self, nodes: i64) -> None:
        """A vector grows by only half at a time, and so would be copied to fresh memory often.

        Room that is never written to takes no memory.
        """
        self.capacity = nodes
        self.first_id = vec[i64](memoryview(self.first_id), capacity=nodes)
        self.parent = _enlarged(self.parent, nodes)
        self.length = _enlarged(self.length, nodes)
        self.stored_at = _enlarged(self.stored_at, nodes)
        self.requests = _enlarged(self.requests, nodes)
        self.eldest_child = _enlarged(self.eldest_child, nodes)
        self.rising = _enlarged(self.rising, nodes)

    def _add_prompt(self, ids: vec[i64], position: i64, stop: i64, node: i64) -> i64:
        while position < stop:
            child = self._child(node, ids[position])
            if child == NONE:
                stored_at = self._store(ids, position, stop)
                return self._new_node(node, ids[position], stop - position, stored_at, 1)
            matched = self._match(child, ids, position, stop)
            node = child if matched == i64(self.length[child]) else self._split(child, matched)
            self.requests[node] += 1
            position += matched
        return node

    def _child(self, parent: i64, first_id: i64) -> i64:
        if parent >= 0:
            eldest = i64(self.eldest_child[parent])
            if eldest == NONE or self.first_id[eldest] == first_id:
                return eldest
        if self._is_highest(first_id):
            return NONE
        if (place := self._rising_place(parent, first_id)) != NONE:
            return i64(self.rising[place])
        return (self.slots[self._slot(parent, first_id)] & LOW_HALF) - 1

    def _is_highest(self, first_id: i64) -> bool:
        return len(self.rising) == 0 or first_id > self.highest_id

    def _rising_id(self, place: i64) -> i64:
        return self.first_id[i64(self.rising[place])]

    def _rising_place(self, parent: i64, first_id: i64) -> i64:
        """This child's place in `rising`, or NONE."""
        place = self.recent[first_id % RECENT]
        if self._rising_id(place) != first_id:
            place = self._nearest_rising(first_id)
            if self._rising_id(place) != first_id:
                return NONE
            self.recent[first_id % RECENT] = place
        return place if i64(self.parent[i64(self.rising[place])]) == parent else NONE

    def _nearest_rising(self, first_id: i64) -> i64:
        """The id's place in `rising`, if it has one. Searches back from the likelier end."""
        high: i64 = len(self.rising) - 1
        step: i64 = 256
        while high >= step and self._rising_id(high - step) >= first_id:
            high -= step
            step *= 4
        low = max(0, high - step)
        span = high - low + 1
        while span > 1:  # without a branch to guess wrongly
            half = span >> 1
            low += half * i64(self._rising_id(low + half) <= first_id)
            span -= half
        return low

    def _match(self, node: i64, ids: vec[i64], position: i64, stop: i64) -> i64:
        most = i64(self.length[node])
        if stop - position < most:
            most = stop - position
        matched: i64 = 1
        at = i64(self.stored_at[node])
        if at == COUNTING:
            first = self.first_id[node]
            while matched < most and ids[position + matched] == first + matched:
                matched += 1
        else:
            stored = self.stored
            while matched < most and ids[position + matched] == stored[at + matched]:
                matched += 1
        return matched

    def _store(self, ids: vec[i64], position: i64, stop: i64) -> i64:
        first = ids[position]
        if first < LARGEST_COUNTING_ID:
            at = position + 1
            while at < stop and ids[at] == first + (at - position):
                at += 1
            if at == stop:
                return COUNTING
        stored = self.stored
        stored_at = len(stored)
        for at in range(position, stop):
            stored = append(stored, ids[at])
        self.stored = stored
        return stored_at

    def _split(self, node: i64, kept: i64) -> i64:
        """Make a new node of the first blocks. The rest keeps the number, which others hold."""
        first, at = self.first_id[node], i64(self.stored_at[node])
        head = self._new_node(i64(self.parent[node]), first, kept, at, self.requests[node])
        self.eldest_child[head] = i32(node)
        self.parent[node] = i32(head)
        self.length[node] -= i32(kept)
        if at == COUNTING:
            self.first_id[node] = first + kept
        else:
            self.first_id[node] = self.stored[at + kept]
            self.stored_at[node] = i32(at + kept)
        return head

    def _new_node(
        self, parent: i64, first_id: i64, length: i64, stored_at: i64, requests: i32
    ) -> i64:
        """The new node replaces any child of `parent` that begins with the same id."""
        node = len(self.parent)
        self.parent = append(self.parent, i32(parent))
        self.first_id = append(self.first_id, first_id)
        self.length = append(self.length, i32(length))
        self.stored_at = append(self.stored_at, i32(stored_at))
        self.requests = append(self.requests, requests)
        self.eldest_child = append(self.eldest_child, i32(NONE))
        if parent >= 0:
            eldest = i64(self.eldest_child[parent])
            if eldest == NONE or self.first_id[eldest] == first_id:
                self.eldest_child[parent] = i32(node)
                return node
        if self._is_highest(first_id):
            self.recent[first_id % RECENT] = len(self.rising)
            self.rising, self.highest_id = append(self.rising, i32(node)), first_id
        elif (place := self._rising_place(parent, first_id)) != NONE:
            self.rising[place] = i32(node)
        else:
            self._index(parent, first_id, node)
        return node

    def _index(self, parent: i64, first_id: i64, node: i64) -> None:
        slot = self._slot(parent, first_id)
        if self.slots[slot] == 0:
            self.used_slots += 1
        self.slots[slot] = _hash(parent, first_id) << 32 | node + 1
        if 2 * self.used_slots > len(self.slots):
            self._grow()

    def _slot(self, parent: i64, first_id: i64) -> i64:
        """Where this child is in the table, or the empty slot where it belongs."""
        key_hash = _hash(parent, first_id)
        mask = len(self.slots) - 1
        slot = key_hash & mask
        while (entry := self.slots[slot]) != 0:
            if entry >> 32 == key_hash:
                node = (entry & LOW_HALF) - 1
                if self.first_id[node] == first_id and i64(self.parent[node]) == parent:
                    break
            slot = (slot + 1) & mask
        return slot

    def _grow(self) -> None:
        slots = filled(2 * len(self.slots), 0)
        mask = len(slots) - 1
        for entry in self.slots:
            if entry != 0:
                slot = (entry >> 32) & mask
                while slots[slot] != 0:
                    slot = (slot + 1) & mask
                slots[slot] = entry
        self.slots = slots

    def close(self) -> None:
        """Free what only `add` needs."""
        self.slots = self.stored = self.first_id = vec[i64]()
        self.rising = vec[i32]()

    def cut(self, end_nodes: Ints) -> tuple[Ints, Ints, Ints]:
        """Each request's chain, then each chain's parent and start. Nothing can be added after.

        A chain goes on into the child that most requests take. Ties and numbers go by the order of
        `end_nodes`, so the answer does not depend on the order in which prompts were added.
        """
        self.close()
        parent, requests = self.parent, self.requests
        # What was kept for matching is not needed any more, and its room is used again.
        heaviest_child, chain_of, end_depth = self.eldest_child, self.stored_at, self.length
        for node in range(len(parent)):
            heaviest_child[node] = 0
            chain_of[node] = -1
        for node in range(len(parent)):
            if (above := i64(parent[node])) >= 0 and requests[node] > heaviest_child[above]:
                heaviest_child[above] = requests[node]

        chains = as_narrow_vector(end_nodes)
        chain_parent, chain_start = vec[i32](capacity=len(chains)), vec[i32](capacity=len(chains))
        path = vec[i64]([0] * 64)
        for row in range(len(chains)):
            node = i64(chains[row])
            unseen: i64 = 0
            while node >= 0 and chain_of[node] < 0:
                if unseen == len(path):
                    path = append(path, 0)
                path[unseen] = node
                unseen += 1
                node = i64(parent[node])
            chain = chain_of[node] if node >= 0 else i32(NONE)
            depth = end_depth[node] if node >= 0 else i32(0)
            while unseen > 0:
                unseen -= 1
                child = path[unseen]
                if node >= 0 and requests[child] == heaviest_child[node]:
                    heaviest_child[node] = -1
                else:
                    chain_parent = append(chain_parent, chain)
                    chain_start = append(chain_start, depth)
                    chain = i32(len(chain_start) - 1)
                depth += end_depth[child]
                end_depth[child] = depth
                chain_of[child] = chain
                node = child
            chains[row] = chain
        return as_narrow_array(chains), as_narrow_array(chain_parent), as_narrow_array(chain_start)


def _enlarged(values: vec[i32], capacity: i64) -> vec[i32]:
    return vec[i32](memoryview(values), capacity=capacity)


def _hash(parent: i64, block_id: i64) -> i64:
    """31 bits. No product passes 63 bits, so the compiled and interpreted builds agree."""
    low = (block_id & LOW_HALF) * 0x2545F491
    high = (block_id >> 32) * 0x1B873593
    mixed = low ^ high ^ ((parent & LOW_HALF) * 0x3C6EF372)
    mixed = ((mixed ^ (mixed >> 31)) & LOW_HALF) * 0x61C88647
    return (mixed ^ (mixed >> 32)) & 0x7FFFFFFF
