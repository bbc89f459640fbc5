"""The slow, obvious simulator: every step is run, and every quantity is counted afresh."""

import math
from itertools import count

from caches.twin_cache import TwinRankedTier, TwinTier, prefixes
from serving.twin.fleet import TwinFleet
from serving.twin.recorder import TwinRecorder
from serving.twin.replica import TwinReplica
from serving.twin.routing import TwinRouter, local_replica
from serving.twin.sequence import TwinSequence
from serving.twin.sglang import TwinSglangReplica
from serving.twin.timer import front_end_ticks, ranks_step_ticks, ticks


class TwinGroup:
    """The ranks that step together. Here, as to a router, each of them is a replica."""

    def __init__(self, index, ranks):
        self.index, self.ranks, self.step_end = index, ranks, None
        self.decode_ticks = 0  # of the last step of decodes alone that started
        self.machine = None
        for rank in ranks:
            rank.group = self


class TwinCluster:
    """`script` is a `TwinScript`, which acts as a router's plug-in does."""

    def __init__(self, rows, workload, spec, script=None):
        self.workload, self.spec, self.size = workload, spec, workload.block_size
        columns = (workload.input_tokens, workload.output_tokens, workload.conversation)
        columns, warmup = (*columns, workload.prompts.cacheable), workload.warmup_requests
        self.sequences = [
            TwinSequence(i, prefixes(ids[:own]), hittable, n, m, i >= warmup, talk, ids[own:])
            for i, ((ids, hittable, _), n, m, talk, own) in enumerate(
                zip(rows, *(column.tolist() for column in columns), strict=True)
            )
        ]
        for each in self.sequences if (classes := workload.classes) else ():
            each.priority = classes.priorities[classes.of_request[each.index]]
        self.recorder = TwinRecorder(self.size, len(spec.pools[0].tiers))
        self.replicas, self.groups, self.ever_held, self.ever_saved = [], [], set(), set()
        self.policy = spec.policy if isinstance(spec.policy, str) else "keeps-the-reused"
        self.clock, self.is_ranked = count(1), self.policy not in ("lru", "radix")
        self.shared = [self.new_tier(tier) for tier in spec.pools[0].tiers]
        self.prefill, self.decode, self.script = [], [], script
        self.fleet = TwinFleet(self)
        self.router = TwinRouter(spec, self.prefill)
        self.decode_router = TwinRouter(spec, self.decode)
        self.held, self.stranded, self.news, self.abandoned = [], [], [], []
        self.calls, self.migrated = [], []  # those that are due, each a time and a function
        self.next_tick = 0 if script and script.tick else None
        self.waits = workload.waits.by_request() if workload.waits else {}
        self.sent_at, self.closed_at, self.scheduled, self.last_send = {}, {}, set(), None
        self.openers = [each for each in self.sequences if each.index not in self.waits]
        for sequence in self.openers[: workload.clients or None]:
            sequence.due = 0 if workload.clients else int(workload.arrival[sequence.index])
        del self.openers[: workload.clients or None]

    def new_tier(self, tier):
        if self.is_ranked:
            return TwinRankedTier(tier.capacity_blocks, self.policy, round(self.spec.ttl_s * 1e12))
        return TwinTier(tier.capacity_blocks)

    def add_group(self, pool, index):
        kind, ranks = self.spec.pools[pool], []
        for _ in range(kind.ranks):
            pairs = zip(kind.tiers, self.shared, strict=True)
            tiers = [common if t.shared else self.new_tier(t) for t, common in pairs]
            scheduler = TwinSglangReplica if self.spec.scheduler == "sglang" else TwinReplica
            ranks.append(scheduler(self, kind, tiers, pool == 1 or len(self.spec.pools) == 1))
        self.replicas += ranks
        (self.prefill, self.decode)[pool].extend(ranks)
        self.groups.append(group := TwinGroup(index, ranks))
        self.groups.sort(key=lambda each: each.index)
        return group

    def run(self, until=None):
        while True:
            times = [each.due for each in self.sequences] + [g.step_end for g in self.groups]
            times += [each.ready_at for replica in self.replicas for each in replica.receiving]
            times += [due for due, *_ in self.news + self.calls]
            if self.is_open():
                times += [self.next_tick, *self.fleet.times()]
            times = [time for time in times if time is not None]
            if not times or (until is not None and min(times) > until):
                return self
            self.instant(min(times))

    def is_open(self):
        due = [each.due for each in self.sequences if each.due is not None]
        return len(self.closed_at) < len(self.sent_at) or bool(due)

    def instant(self, now):
        self.woken, self.now = set(), now
        for replica in self.replicas:
            replica.kv_cache.pool.advance(now)
        for group in [group for group in self.groups if group.step_end == now]:
            group.step_end = None
            for replica in group.ranks:
                self.woken.add(replica)
                for sequence in replica.finish_step(now):
                    self.leave(sequence, replica, now)
        arriving = [each for replica in self.replicas for each in replica.receiving]
        for each in sorted(arriving, key=lambda each: each.index):
            if each.ready_at == now:
                self.receive(each, now)
        while self.between_steps(now):
            pass
        for group in self.groups:
            if group.step_end is None and self.woken.intersection(group.ranks):
                self.start_step(group, now)

    def between_steps(self, now):
        """Does the first thing that is due, if there is one."""
        if due := [each for each in self.calls if each[0] == now]:
            self.calls.remove(due[0])
            due[0][1]()
        elif self.is_open() and self.fleet.change(now):
            pass
        elif self.news and self.news[0][0] == now:
            while self.news and self.news[0][0] == now:
                self.script.hear(self, *self.news.pop(0)[1:])
        elif self.next_tick == now and self.is_open():
            self.script.hear(self, "tick", now, None, None)
            self.next_tick += self.script.tick
        elif due := [each for each in self.sequences if each.due == now]:
            self.arrive(due[0], now)
        else:
            return False
        return True

    def tell(self, kind, sequence, group):
        if self.script and self.script.hear:
            due = self.now + (kind == "preempted")
            self.news.append((due, kind, self.now, sequence.index, group.machine.number))

    def start_step(self, group, now):
        def schedule():
            return [(each, rank) for rank in group.ranks for each in rank.schedule(now)]

        is_ahead = group.ranks[0].kind.schedules_ahead
        admitted = [] if is_ahead and any(rank.batch for rank in group.ranks) else schedule()
        if any(rank.batch for rank in group.ranks):
            work = [rank.work for rank in group.ranks]
            if is_ahead:
                for rank in group.ranks:
                    rank.launch()
                admitted += schedule()
            duration, memory_bound = ranks_step_ticks(group.ranks[0].kind.table, work)
            group.step_end, group.is_memory_bound = now + duration, bool(memory_bound)
            if not any(chunks for chunks, _ in work):
                group.decode_ticks = duration
            self.recorder.busy[group.index, bool(memory_bound)] += duration
        for sequence, rank in admitted:
            self.explain_miss(sequence, rank)

    def arrive(self, sequence, now):
        sequence.due = None
        if self.last_send is not None and now > self.last_send:
            self.drop_late_openers(sequence)
            return
        sequence.arrival = sequence.queued_at = self.sent_at[sequence.index] = now
        if period := self.workload.period:
            sequence.measured = now >= period.start or sequence is self.sequences[-1]
            if sequence.measured and self.last_send is None:
                self.last_send = now + period.length
        self.end_waits()
        self.drop_late_openers(sequence)
        pools = [self.prefill, self.decode] if self.decode and sequence.output else [self.prefill]
        if not all(pool[0].kv_cache.fits(sequence, pool[0].decodes) for pool in pools):
            self.close(sequence, now)
            return
        self.route(sequence, now)

    def route(self, sequence, now):
        if sequence.source:
            choice = any(each.active for each in self.decode) and self.route_decode(sequence)
        elif local := sequence.output and local_replica(self.decode, sequence, self.spec):
            choice = local
        elif self.script:
            choice = self.script.route(self, sequence)
        else:
            choice = any(each.active for each in self.prefill) and self.router.route(sequence)
        self.send(sequence, choice, now)

    def route_decode(self, sequence):
        if self.script:
            return self.script.route_decode(self, sequence)
        return self.decode_router.route_decode(sequence)

    def send(self, sequence, choice, now):
        if choice == "hold":
            self.held.append(sequence)
        elif choice == "reject" or not (choice or self.script or self.fleet.will_have(sequence)):
            self.shed(sequence, now)
        elif choice and self.spec.scheduler == "sglang" and not choice.samples(sequence):
            self.reserve_room(sequence, choice, now)
        elif choice:
            self.dispatch(sequence, choice, now)
        elif sequence.source and (group := sequence.source.group).machine.role == 1:
            self.release_source(sequence)
            self.start_again(sequence, group, now)
        else:
            self.stranded.append(sequence)

    def reserve_room(self, sequence, replica, now):
        room = sequence.again()
        room.is_room, room.admitted = True, now
        if choice := any(each.active for each in self.decode) and self.route_decode(room):
            sequence.partner, room.partner, room.replicas = room, sequence, [replica]
            room.prefilled_on = replica
            self.dispatch(sequence, replica, now)
            replica.waiting.remove(sequence)
            self.dispatch(room, choice, now)
        elif self.script or self.fleet.will_have(room):
            sequence.fetch_from = None
            self.stranded.append(sequence)
        else:
            self.shed(sequence, now)

    def take_stranded(self):
        stranded, self.stranded = self.stranded, []
        return stranded

    def shed(self, sequence, now):
        self.release_source(sequence)
        sequence.is_shed = True
        self.close(sequence, now)

    def restart(self, lost, group, now):
        """The group has failed. Its caches are already empty."""
        for sequence in lost:
            self.remove(sequence, group)
        for sequence in lost:
            self.start_again(sequence, group, now)

    def remove(self, sequence, failed=None):
        if sequence in self.stranded + self.held:
            (self.held if sequence in self.held else self.stranded).remove(sequence)
        else:
            for each in filter(None, [sequence.partner, sequence]):
                (replica := each.replicas[-1]).load.remove(each)
                if replica.group is not failed:
                    self.woken.add(replica)
                    replica.withdraw(each)
        if sequence.source and sequence.source.group is failed:
            sequence.source.load.remove(sequence)
            sequence.source = None
        self.release_source(sequence)

    def start_again(self, sequence, group, now):
        self.abandoned.append(sequence)
        self.sequences[sequence.index] = again = sequence.again()
        self.tell("restarted", sequence, group)
        self.route(again, now)

    def dispatch(self, sequence, replica, now):
        cached = replica.kv_cache.hit(sequence) * self.size
        sequence.size_on_joining = max(0, sequence.prompt - cached)
        if sequence.pulls:
            sequence.queued_tokens, sequence.handed_over = 0, True
        elif sequence.admitted is None:
            sequence.queued_tokens, sequence.prefilled_on = sequence.size_on_joining, replica
        if any(rank.running for rank in replica.group.ranks) and not sequence.token_times:
            table = replica.kind.table
            steps = table.hand_over_steps if sequence.pulls else table.arrival_steps
            sequence.unseen += ticks(steps * replica.group.decode_ticks / 1e12)
        sequence.replicas.append(replica)
        replica.waiting.append(sequence)
        replica.load.append(sequence)
        self.woken.add(replica)

    def leave(self, sequence, replica, now):
        if not sequence.token_times:
            replica.kv_cache.hand_over(sequence)
            sequence.source, sequence.held_at_source = replica, replica.kv_cache.held(sequence)
            sequence.queued_at = now
            if sequence.partner:
                self.send_to_room(sequence, sequence.partner, now)
            else:
                self.route(sequence, now)
            return
        replica.load.remove(sequence)
        handed_over = sequence.handed_over
        sequence.finish = now + front_end_ticks(replica.kind.table, sequence.prompt, handed_over)
        sequence.finish += sequence.unseen
        self.recorder.finished(sequence)
        self.close(sequence, sequence.finish)

    def send_to_room(self, sequence, room, now):
        """The room becomes the request."""
        self.sequences[sequence.index], room.partner = room, None
        room.source, room.held_at_source = sequence.source, sequence.held_at_source
        room.source.load[room.source.load.index(sequence)] = room
        room.first_attempt, room.prefill = sequence.first_attempt or sequence, sequence.prefill
        room.ready_at = room.replicas[-1].kv_cache.pull(room, now)
        room.queue += sequence.queue
        room.transfer += sequence.transfer + room.ready_at - now
        room.unseen, room.preemptions = room.unseen + sequence.unseen, sequence.preemptions

    def receive(self, sequence, now):
        replica = sequence.replicas[-1]
        if sequence.is_room and (waiter := sequence.partner):
            sequence.ready_at, waiter.queued_at, replica = None, now, waiter.replicas[-1]
            waiter.size_on_joining = max(
                0, waiter.prompt - replica.kv_cache.hit(waiter) * self.size
            )
            replica.waiting.append(waiter)
        elif sequence.is_room:
            self.release_source(sequence)
            self.send_first_token(sequence, replica, now)
        else:
            replica.receive(sequence)
            self.release_source(sequence)
        self.woken.add(replica)

    def send_first_token(self, sequence, replica, now):
        if (step_end := replica.group.step_end) is not None:
            sequence.ready_at, sequence.queue = step_end, sequence.queue + step_end - now
            return
        replica.receive(sequence)
        sequence.is_room, sequence.computed = False, sequence.prompt
        if replica.add_token(sequence, now):
            self.leave(sequence, replica, now)

    def release_source(self, sequence):
        if source := sequence.source:
            source.kv_cache.release(*sequence.held_at_source)
            source.load.remove(sequence)
            self.woken.add(source)
            sequence.source = None

    def close(self, sequence, now):
        sequence.closed, self.closed_at[sequence.index] = True, now
        self.end_waits()
        if self.openers:
            opener = self.opener(sequence.index)
            if all(each.closed for each in self.sequences if self.opener(each.index) == opener):
                self.openers.pop(0).due = now

    def drop_late_openers(self, sequence):
        """Each opener looks at the next one's time, so that no tick follows the load's end."""
        later = [e for e in self.sequences[sequence.index + 1 :] if e.index not in self.waits]
        is_opener = sequence.index not in self.waits
        if is_opener and later and self.last_send is not None and later[0].due > self.last_send:
            for each in later:
                each.due = None

    def end_waits(self):
        for index in self.waits.keys() - self.scheduled:
            times = [
                (self.sent_at if from_send else self.closed_at).get(other, math.inf) + delay
                for other, delay, from_send in self.waits[index]
            ]
            if max(times) < math.inf:
                self.scheduled.add(index)
                if self.last_send is None or max(times) <= self.last_send:
                    self.sequences[index].due = max(times)

    def opener(self, index):
        """The last of those that it waits for, through any others."""
        found = {index}
        for later in range(index, -1, -1):
            found |= {other for other, *_ in self.waits.get(later, ()) if later in found}
        return max(found - self.waits.keys())

    def explain_miss(self, sequence, replica):
        has_replies = self.workload.prompts.with_reply is not None
        others = self.replicas if self.spec.local_prefill or has_replies else self.prefill
        hits = [each.kv_cache.hit(sequence) for each in others if each.active and each != replica]
        longest = min(max(hits, default=0), sequence.once_cached)
        sequence.longest_hit = max(sequence.hit, longest)
