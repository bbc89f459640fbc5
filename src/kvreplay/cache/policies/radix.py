"""SGLang's RadixCache: any order of leaves, but a node at a time."""

from kvreplay.cache.policy import Policy


def radix(order: Policy) -> Policy:
    order.whole_nodes = True
    order.forgets_history = False
    return order
