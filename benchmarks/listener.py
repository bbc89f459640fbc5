"""A router that keeps its own count of each replica's requests, from every event."""

from collections import Counter

import kvreplay


class CountsItsOwn(kvreplay.Router):
    tick_s = 1.0

    def __init__(self):
        self.load, self.heard = Counter(), Counter()

    def route(self, request, replicas):
        best = min(range(len(replicas)), key=self.load.__getitem__)
        self.load[best] += 1
        return best

    def on_event(self, event, cluster):
        self.heard[event.kind] += 1
        if event.kind == "finished":
            self.load[event.replica] -= 1
