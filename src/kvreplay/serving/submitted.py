"""The requests that an open cluster has been given, in a few numbers each."""

# Compiled by mypyc.
from array import array
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, Final, NamedTuple, cast

import numpy as np

from kvreplay.arrays import Ints, Prompts
from kvreplay.cache.extent import NONE
from kvreplay.cache.growing import GrowingTree, is_count
from kvreplay.cache.hit_rule import block_limits, in_blocks_of
from kvreplay.config.slo import Slo
from kvreplay.errors import DataError
from kvreplay.plugins.facts import RequestFacts, Tag
from kvreplay.trace.limits import MAX_TOKENS
from kvreplay.trace.model import BlockTree, Trace
from kvreplay.trace.read.tags import tag_of
from kvreplay.trace.tree.blocks import recut
from kvreplay.trace.tree.replies import link_replies
from kvreplay.trace.tree.walks import last_chains

FORMAT = "submitted"
_EACH_ITS_OWN = cast(Ints, range(2**62))  # the codes of a tag whose values are listed by request


class Submission(NamedTuple):
    """As a user gave it, and so unchecked."""

    input_tokens: Any
    output_tokens: Any
    block_ids: Any = ()
    reply_ids: Any = ()  # of the blocks after the prompt's last full one
    conversation: Any = None
    tags: Any = None
    request_class: int = 0


class Blocks(NamedTuple):
    """A request's, in the engine's blocks. `chain` is in the tree of `Submitted`."""

    chain: int
    cacheable: int
    hittable: int
    with_reply: int  # or NONE


class Submitted:
    """It is a trace without ids until some request has them. Then one without shares nothing."""

    def __init__(
        self, block_size: int, engine_block_size: int | None, slos: tuple[Slo, ...]
    ) -> None:
        """`engine_block_size` is given for a hybrid model."""
        self.block_size, self.engine_block_size = block_size, engine_block_size
        self.tree: Final = GrowingTree()
        self.has_ids = False
        self.chain_parent, self.chain_start = array("q"), array("q")  # in the engine's blocks
        self.chain, self.cacheable = array("q"), array("q")  # by request, as in `Blocks`
        self.replies: dict[int, int] = {}  # by request: its blocks with the reply's, if it has ids
        self.conversation, self.turn, self.class_of = array("q"), array("q"), array("q")
        self._conversations: dict[Hashable, tuple[int, int]] = {}  # each one's number and turns
        self._num_conversations = 0
        self._tags: dict[str, Tag] = {}
        columns: Any = (self.chain_parent, self.chain_start, self.chain, *[self.cacheable] * 3)
        of_request = cast(Ints, self.class_of) if len(slos) > 1 else None
        known = Prompts(*columns), cast(Ints, self.conversation), self._tags, None
        self.facts = RequestFacts(*known, slos, of_request)
        vars(self.facts)["turn"] = self.turn  # in place of the cached property

    def __len__(self) -> int:
        return len(self.chain)

    def add(self, given: Submission) -> Blocks:
        """After an error, nothing has been added."""
        row, prompt, output = len(self.chain), given.input_tokens, given.output_tokens
        if not (is_count(prompt, 1, MAX_TOKENS) and is_count(output, 0, MAX_TOKENS)):
            raise DataError(
                f"request {row}: expected whole input_tokens from 1 and output_tokens from 0, up "
                f"to {MAX_TOKENS:,}; got {prompt!r} and {output!r}"
            )
        is_named = given.conversation is None or isinstance(given.conversation, Hashable)
        if not (is_named and _are_tags(given.tags)):
            raise DataError(f"request {row}: expected a hashable conversation, and tags by name")
        blocks = self._blocks(row, int(prompt), int(output), given)
        self._list_chains()
        self.chain.append(blocks.chain)
        self.cacheable.append(blocks.cacheable)
        self._join(given.conversation)
        if self.facts.class_of is not None:
            self.class_of.append(given.request_class)
        if given.tags or self._tags:
            self._tag(row, given.tags or {})
        return blocks

    def set_reply(self, row: int, given: Submission) -> Blocks:
        """`given` has the request's prompt again."""
        self.replies.pop(row, None)
        blocks = self._blocks(row, given.input_tokens, given.output_tokens, given)
        self._list_chains()
        self.chain[row] = blocks.chain
        return blocks

    def _list_chains(self) -> None:
        while (chain := len(self.chain_start)) < len(self.tree.start):
            start = self.tree.start[chain] * self.block_size
            self.chain_parent.append(self.tree.parent[chain])
            self.chain_start.append(start // (self.engine_block_size or self.block_size))

    def _blocks(self, row: int, prompt: int, output: int, given: Submission) -> Blocks:
        tree, size = self.tree, self.block_size
        cacheable, hittable, _ = block_limits(prompt, size)
        ids, with_reply = tree.numbered(given.block_ids, row), NONE
        if len(ids):
            tree.check_count(len(ids), prompt, size, row)
        if len(reply := tree.numbered(given.reply_ids, row)):
            with_reply = (prompt + max(output - 1, 0)) // size  # the last token has no KV
            most = -(-(prompt + output) // size)
            if len(ids) < cacheable or not with_reply <= cacheable + len(reply) <= most:
                raise DataError(
                    f"request {row}: expected block_ids, and {with_reply - cacheable} reply_ids "
                    f"for the blocks of {size} that its reply fills; got {len(reply)}"
                )
            ids, self.replies[row] = tree.joined(ids, cacheable, reply), with_reply
        if len(ids):
            chain, self.has_ids = tree.add(ids, max(cacheable, with_reply)), True
        elif self.has_ids and cacheable:
            chain = tree.add_unknown(NONE, 0)
        else:
            return Blocks(NONE, 0, 0, NONE)
        blocks = Blocks(chain, cacheable, hittable, with_reply)
        if self.engine_block_size is None:
            return blocks
        own = Prompts(*np.array([0, 0, chain, cacheable, hittable, 0, with_reply])[:, None])
        own = in_blocks_of(self.engine_block_size, own, size, *np.array([[prompt], [output]]))
        with_reply = NONE if with_reply == NONE else int(own.inserted[0])
        return Blocks(chain, int(own.cacheable[0]), int(own.hittable[0]), with_reply)

    def _join(self, conversation: Hashable) -> None:
        number, turn = self._conversations.get(conversation, (self._num_conversations, 0))
        self._num_conversations += turn == 0
        if conversation is not None:
            self._conversations[conversation] = number, turn + 1
        self.conversation.append(number)
        self.turn.append(turn)

    def _tag(self, row: int, tags: Mapping[str, Any]) -> None:
        for name in tags.keys() - self._tags.keys():
            self._tags[name] = Tag(_EACH_ITS_OWN, cast(Any, [None] * row))
        for name, tag in self._tags.items():
            cast(list[Any], tag.values).append(tags.get(name))

    def trace(self, arrival_ns: Ints, prompt: Ints, output: Ints, keep: Iterable[str]) -> Trace:
        """It has a tag for each name in `keep`, even if no request was given one."""
        chain, blocks = np.array(self.chain), prompt // self.block_size * self.has_ids
        for row in np.flatnonzero((chain == NONE) & (blocks > 0)).tolist():
            chain[row] = self.tree.add_unknown(NONE, 0)
        tree = BlockTree(*(np.array(memoryview(v)) for v in (self.tree.parent, self.tree.start)))
        values = {name: [None] * len(chain) for name in keep}
        values |= {name: list(tag.values) for name, tag in self._tags.items()}
        trace = Trace(
            arrival_ns=arrival_ns,
            input_tokens=prompt,
            output_tokens=output,
            id_count=blocks,
            chain=last_chains(tree.parent, tree.start, chain, blocks) if self.has_ids else chain,
            tree=tree,
            conversation=np.array(self.conversation),
            previous_turn=np.full(len(chain), NONE),
            think_ns=np.full(len(chain), NONE),
            block_size=self.block_size if self.has_ids else None,
            format=FORMAT,
            tags={name: tag_of(listed) for name, listed in values.items()},
        )
        if not self.replies:
            return recut(trace) if self.has_ids else trace
        with_reply = blocks.copy()
        with_reply[list(self.replies)] = list(self.replies.values())
        return link_replies(trace, chain, with_reply, output)


def _are_tags(tags: object) -> bool:
    return tags is None or (isinstance(tags, Mapping) and all(isinstance(n, str) for n in tags))
