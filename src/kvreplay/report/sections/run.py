"""The report of `kvreplay run`."""

from collections.abc import Iterator

from kvreplay.evaluate.summary import (
    PoolFigures,
    Roofline,
    Serving,
    Summary,
    Verdict,
    gpu_names,
    merit,
)
from kvreplay.report.sections.fleet import fleet_subject, fleet_tiles, models_section
from kvreplay.report.sections.report import IN_FULL, Report, Room, Section, ShellCommand, Tile
from kvreplay.report.sections.run_tables import (
    GOODPUT,
    cache_table,
    class_tables,
    contenders,
    fleet_tables,
    gpu_time_table,
    hits_tables,
    latency_table,
    layout_table,
    leading,
    lost_shares,
    task_table,
    throughput_tables,
)
from kvreplay.report.sections.stated import (
    NO_REUSE,
    Stated,
    has_own_pools,
    model_assumption,
    money_sentence,
    nodes_assumption,
    price_tile,
    trace_assumptions,
    traffic_words,
)
from kvreplay.report.tables import store_name
from kvreplay.words.formatting import amount, counted, duration, latency, share, size
from kvreplay.words.notices import restored

CACHE, ROOFLINE = "What does the cache save?", "Compute or memory?"
LATENCY, LOAD = "How long do requests wait?", "How does the load move?"
TASKS = "How long does a task take?"
FLEET, TIME = "How does the fleet change?", "Where does the time go?"


def run_report(summary: Summary, room: Room) -> Report:
    if summary.models:
        return _fleet_report(summary, room)
    stated, verdict, replicas = Stated.of(summary.settings), summary.verdict, _replicas(summary)
    assumptions = [
        *trace_assumptions(summary.trace, stated),
        model_assumption(summary.settings, names_replica=not summary.roofline.pools),
        *replicas.items(),
        *([("Hits", stated.hits_sentence())] if room.details else []),
    ]
    sections = [_cache(summary, stated, room), _roofline(summary, stated, bool(replicas), room)]
    subject = f"{stated.model} on {_hardware(summary, stated)} · {traffic_words(summary, stated)}"
    if verdict is None:
        answer, tiles = _replay_answer(summary), _replay_tiles(summary)
        unknowns = (each for each in map(restored, summary.notices) if each.group == "unknown")
        if why := "; and ".join(map(str, unknowns)):
            answer += f" No latency is projected: {why}."
        return Report(
            "Cache replay", answer, subject, tiles, assumptions, sections, summary.settings
        )
    best = min(summary.serving, key=merit)
    if room.details:
        assumptions += [("Cluster", _cluster(summary, stated)), ("SLO", stated.slo_sentence())]
    assumptions += nodes_assumption(best, always=False)
    more_gpus = ShellCommand("To find how many GPUs can carry it", verdict.plan_command or "")
    answers = (
        money_sentence(best),
        _cache_answer(summary),
        _bound_answer(summary),
        verdict.sentence,
    )
    layouts = leading(summary.serving, room.layouts)
    return Report(
        kind="Serving projection",
        # In brief, the sections are short enough to be the answer.
        answer=" ".join(filter(None, answers if room.details else answers[:1])),
        subject=subject,
        tiles=_tiles(summary, stated, best),
        assumptions=assumptions,
        sections=[
            *sections,
            _comparison(summary, stated, verdict, room),
            *_serving_sections(layouts, stated, room),
        ],
        settings=summary.settings,
        caveat=verdict.accuracy if room.details else "",
        commands=[more_gpus] if verdict.plan_command else [],
    )


def _fleet_report(summary: Summary, room: Room) -> Report:
    """Each model's own report is one section or, with room for details, several."""
    best = {
        name: min(own.serving, key=merit) for name, own in summary.models.items() if own.serving
    }
    named = {name: (f"{each.describe_gpus()}, {each.layout}", each) for name, each in best.items()}
    sections = [models_section(summary.models, named, summary.fleet)] if best else []
    commands: list[ShellCommand] = []
    for name, own in summary.models.items():
        report = run_report(own, room)
        commands += (each._replace(purpose=f"{name}: {each.purpose}") for each in report.commands)
        if room is IN_FULL:
            sections += (each._replace(title=f"{name}: {each.title}") for each in report.sections)
        else:
            findings = [report.answer if room.details or not own.verdict else own.verdict.sentence]
            tables = [each for part in report.sections[2:3] for each in part.tables if room.details]
            sections.append(Section(f"How does {name} do?", findings, tables))
    saved = f"With one cache for each model, {share(summary.caches[0].hit_rate)} of tokens hit."
    return Report(
        kind="Serving projection" if best else "Cache replay",
        answer=summary.verdict.sentence if summary.verdict else saved,
        subject=fleet_subject(summary, len(summary.models)),
        tiles=list(fleet_tiles(summary.fleet)),
        assumptions=list(trace_assumptions(summary.trace, Stated.of(summary.settings))),
        sections=sections,
        settings=summary.settings,
        caveat=summary.verdict.accuracy if summary.verdict and room.details else "",
        commands=commands,
    )


def _cache_answer(summary: Summary) -> str:
    cache, ceiling = summary.caches[0], summary.ceiling
    if cache.hit_rate is None:
        return "The trace has no block ids, so what a cache saves is unknown."
    if not ceiling.hit_tokens:
        return NO_REUSE
    needs_size = ":" not in cache.spec and cache.capacity_bytes is not None
    room = f" of {size(cache.capacity_bytes)}" if needs_size else ""
    one, saved = f"One {cache.spec} cache{room}", share(cache.hit_rate)
    answer = f"{one} saves computing {saved} of prompt tokens."
    if (best := min(summary.serving, key=merit)).completed:
        answer = (
            f"With {best.layout}, caching saves computing {share(best.hit_rate)} of prompt tokens. "
            f"{one} for all the traffic saves {saved}."
        )
    return f"{answer} The ceiling, with a cache that never evicts, is {share(ceiling.hit_rate)}."


def _bound_answer(summary: Summary) -> str:
    shares = summary.roofline.memory_bound_shares()
    answer = (
        f"Run alone, {share(1 - shares['prefills'])} of prefills (reading a prompt) are "
        f"compute-bound and {share(shares['prefills'])} memory-bound"
    )
    if "decodes" in shares:
        answer += f"; {share(shares['decodes'])} of decodes (writing a reply) are memory-bound"
    return f"{answer}."


def _hardware(summary: Summary, stated: Stated) -> str:
    if len(names := gpu_names(summary.serving)) > 1:
        return f"{stated.gpus} GPUs ({' and '.join(names)})"
    return f"{stated.gpus} × {names[0]}" if names else str(stated.gpu)


def _replicas(summary: Summary) -> dict[str, str]:
    """A line on each role's replica. Empty if the cluster's options describe every replica."""
    pools = {pool.role: pool for layout in summary.serving for pool in layout.pools}
    if "decode" not in pools or not has_own_pools(summary.settings):
        return {}
    lines = {}
    for role, pool in sorted(pools.items(), key=lambda item: item[0] != "colocated"):
        line = pool.describe()
        if pool.max_batch_tokens and pool.max_seqs:
            line += f"; steps of {pool.max_batch_tokens:,} tokens and {pool.max_seqs:,} sequences"
        lines[f"{role.capitalize()} replica"] = f"{line}; {_stores(pool)}"
    return lines


def _stores(pool: PoolFigures) -> str:
    """One replica's room for prefixes."""
    parts = []
    for store in pool.stores:
        name = store_name(store.name)
        parts.append(f"{size(store.capacity_bytes)} in {name}{' (shared)' if store.shared else ''}")
    ranks = f", split among its {pool.tp} ranks" if pool.attention_dp and pool.tp > 1 else ""
    return " and ".join(parts) + ranks


def _cluster(summary: Summary, stated: Stated) -> str:
    statement = f"The {stated.scheduler} scheduler, with a {stated.queue} queue."
    if any(len(layout.pools) > 1 for layout in summary.serving):
        statement += f" KV leaves a prefill GPU at {stated.link}."
    return statement


def _tiles(summary: Summary, stated: Stated, best: Serving) -> list[Tile]:
    note = f"with {best.layout}"
    if best.judged_attainment != best.slo_attainment:
        note += f"; {share(best.judged_attainment)} at worst"
    tiles = [Tile("Meet the SLO", share(best.slo_attainment), note)]
    tiles += [stated.latency_tile("ttft", best.ttft_ms.p99)]
    tiles += [stated.latency_tile("tpot", best.tpot_ms.p99)]
    if best.price_per_hour:
        return [price_tile(best), *tiles]
    if best.hit_rate is None:
        return [*tiles, Tile("Goodput", amount(best.goodput_rps), "requests a second")]
    ceiling = f"the ceiling is {share(summary.ceiling.hit_rate)}"
    return [*tiles, Tile("Cache hit rate", share(best.hit_rate), ceiling)]


def _replay_answer(summary: Summary) -> str:
    cache = summary.caches[0]
    if cache.hit_rate is None:
        bound = cache.memory_bound_prefills / summary.trace.measured_requests
        return (
            f"{share(bound)} of prefills are memory-bound. The trace has no block ids, so "
            "its hit rate is unknown."
        )
    return (
        f"The {cache.spec} cache serves {share(cache.hit_rate)} of prompt tokens, of a "
        f"possible {share(summary.ceiling.hit_rate)}."
    )


def _replay_tiles(summary: Summary) -> list[Tile]:
    cache, requests = summary.caches[0], summary.trace.measured_requests
    bound = cache.memory_bound_prefills
    return [
        Tile("Cache hit rate", share(cache.hit_rate), f"with {cache.spec}"),
        Tile("Ceiling", share(summary.ceiling.hit_rate), "with endless room"),
        Tile("Cache size", size(cache.capacity_bytes), "one copy of the KV"),
        Tile("Memory-bound prefills", share(bound / requests), f"{bound:,} of {requests:,}"),
    ]


def _comparison(summary: Summary, stated: Stated, verdict: Verdict, room: Room) -> Section:
    shown, first = leading(summary.serving, room.layouts), summary.serving[0]
    slo = "each class's own" if stated.class_ else stated.slo
    notes = []
    if any(each.max_load for each in shown):
        notes.append("Most load is the multiple of this one that still meets the target.")
    if room.details:
        owner = "prefill replica" if (pool := first.pools[0]).role == "prefill" else "replica"
        findings = [
            _meaning(min(shown, key=merit)),
            f"A cluster of {stated.gpus} GPUs, {stated.router} router. Each {owner} has its own "
            f"cache, {_stores(pool)}; {size(_cluster_bytes(pool))} in all for {first.layout}.",
            f"The SLO is {slo}; {share(verdict.idle_slo_misses)} miss it even on an idle replica "
            "with every hit.",
        ]
        by_class = class_tables({each.layout: each for each in leading(shown, room.featured)})
        notes.append("Goodput is requests a second that meet the SLO.")
        compared = layout_table(shown)
    else:  # the verdict names the best
        shown = contenders(summary.serving, room.layouts)
        meanings = {len(each.pools): _meaning(each) for each in sorted(shown, key=merit)[::-1]}
        findings = [
            verdict.sentence + "\n" + " ".join(meanings[count] for count in sorted(meanings))
        ]
        whole = layout_table(shown).without(GOODPUT, "end to\nend p90", "mem-bound\nprefills")
        rows = [row._replace(tag="overloaded" if row.tone == "bad" else "") for row in whole.rows]
        compared, by_class = whole._replace(rows=rows), []
        group = f"{stated.window_words}{' of any class' if first.classes else ''}"
        is_shown = any(each.judged_attainment != each.slo_attainment for each in shown)
        worst = [f"At worst is in the worst {group}."] if is_shown else []
        notes = [
            f"On {counted(stated.gpus, 'GPU')} with the {stated.router} router. The SLO is {slo}: "
            "the time to the first token, and for each later one.",
            *worst,
            *notes,
        ]
    hidden = len(summary.serving) - len(shown)
    if hidden or not room.details:
        others = f"{counted(hidden, 'other layout')}, " if hidden else ""
        notes.append(f"--details has {others}more figures and their error.")
    title = "Colocated or split?" if len(shown) > 1 else "How does it perform?"
    return Section(title, findings, [compared._replace(caption=" ".join(notes)), *by_class])


def _meaning(layout: Serving) -> str:
    """What the layout's name stands for."""
    first, *others = layout.pools
    if not others:
        replicas = counted(first.replicas, "replica")
        return f"Colocated is {replicas}, each both reading prompts and generating tokens."
    meaning = (
        f"{layout.layout} is {counted(first.replicas, 'replica')} for reading prompts "
        f"(prefill) and {others[0].replicas:,} for generating tokens (decode)."
    )
    if layout.layout.endswith("conditional"):
        meaning += " A decode replica reads a short prompt itself."
    return meaning


def _cluster_bytes(pool: PoolFigures) -> int | None:
    """Distinct room: a write-through tier repeats what is above it."""
    total = 0
    for store in pool.stores:
        if store.capacity_bytes is None:
            return None
        room = store.capacity_bytes * (1 if store.shared else pool.replicas)
        total = max(total, room) if store.write_through else total + room
    return total


def _cache(summary: Summary, stated: Stated, room: Room) -> Section:
    ceiling, findings, tables = summary.ceiling, [], [cache_table(summary)]
    if summary.verdict and not room.details:
        return Section(CACHE, [_cache_answer(summary)], tables if len(summary.caches) > 1 else [])
    if ceiling.hit_rate is not None:
        reuse = f"{share(ceiling.hit_rate)} of prompt tokens repeat an earlier prefix"
        findings.append(f"{reuse}; that is the ceiling." if ceiling.hit_tokens else NO_REUSE)
    best = min(summary.serving, key=merit, default=None)
    if best and best.completed and (lost := lost_shares(summary, best)):
        names = {"hit_rule": "the hit rule"}
        if stated.ttl:
            names["capacity"] = "capacity or expiry"
        parts = [f"{part} to {names.get(c, c)}" for c, part in lost.items() if c != "rejected"]
        if best.completed < best.requests:
            parts.append(f"{lost['rejected']} in requests not served")
        findings.append(f"As shares of all prompt tokens, {best.layout} loses {', '.join(parts)}.")
    findings.append("The table is of one cache that sees all the traffic, a request at a time.")
    if best and room.details:
        tables += hits_tables(summary, leading(summary.serving, room.featured))
    return Section(CACHE, findings, tables)


def _roofline(summary: Summary, stated: Stated, pools_differ: bool, room: Room) -> Section:
    if summary.verdict and not room.details:
        return Section(ROOFLINE, [_bound_answer(summary)])
    roofline, blur = summary.roofline, summary.roofline.block_blur
    shares = {name: share(each) for name, each in roofline.memory_bound_shares().items()}
    findings = [
        f"Work that does under {_ridge(roofline)} waits for memory, not for arithmetic. Run alone, "
        f"that is {' and '.join(f'{part} of {name}' for name, part in shares.items())}."
    ]
    if blur and blur.threshold_tokens > 1:
        when = f"below {blur.threshold_tokens:,} new tokens"
        if blur.threshold_tokens > blur.median_prompt_tokens:
            when = "even with nothing cached"
        findings[0] += f" The median prompt's prefill is memory-bound {when}."
    if blur and blur.memory_bound_at_most > roofline.prefill.memory_bound:
        at_most = share(blur.memory_bound_at_most / summary.trace.measured_requests)
        findings.append(
            f"The trace shows reuse only in {summary.trace.block_size:,}-token blocks, so the true "
            f"share of prefills is between {shares['prefills']} and {at_most}."
        )
    if roofline.pools:
        findings.append(
            "The cache and the prefills are a prefill replica's, and the decodes a decode one's."
        )
    elif pools_differ:
        replica = f"{stated.gpu} at TP {stated.tp}"
        findings.append(f"The cache and both phases are those of one replica on {replica}.")
    elif stated.attention_dp and stated.tp != 1:
        findings.append(
            "That cache is all the ranks' room together. In an engine each rank has its own."
        )
    return Section(ROOFLINE, findings)


def _ridge(roofline: Roofline) -> str:
    prefill = f"{roofline.ridge:,.0f}"
    decode = f"{roofline.pools[-1].ridge:,.0f}" if roofline.pools else prefill
    attention = f"{roofline.attention_ridge or roofline.ridge:,.0f}"
    words = f"{prefill} FLOPs a byte"
    if attention != prefill:
        words += f" ({attention} in attention)"
    return words if prefill == decode else f"{words} for prefill and {decode} for decode"


def _work(best: Serving, featured: list[Serving], stated: Stated) -> Section:
    findings = [
        f"{best.layout} gives {amount(best.output_tokens_per_s_per_gpu)} output tokens a second "
        f"for each GPU and {amount(best.tokens_per_s_per_user)} for each user, in "
        f"{amount(best.gpu_hours)} GPU-hours. In its worst {stated.window_words}, "
        f"{share(best.worst_window_attainment)} meet the SLO."
    ]
    if loads := [pool.describe_load() for pool in best.pools if pool.peak_load]:
        findings.append(f"At the peak, {'; '.join(loads)}.")
    tables = [each for each in throughput_tables(featured, stated) if each.rows]
    return Section("How hard do the GPUs work?", findings, tables)


def _task_answer(best: Serving) -> str:
    assert best.tasks is not None
    tasks, times = best.tasks, best.task_s
    known = {"on average": times.mean, "at the median": times.p50, "at p90": times.p90}
    takes = ", ".join(f"{duration(each)} {name}" for name, each in known.items() if each)
    what, others = "what an agent does between two inputs from a person", "tools"
    if tasks.are_conversations:
        what, others = "a conversation, as the trace does not tell tools from people", "pauses"
    return (
        f"A task is {what}. With {best.layout}, one takes {takes or 'longer than the run'}. "
        f"Of that time, {share(tasks.model)} is in the model, {share(tasks.think)} "
        f"in {others} and {share(tasks.queue)} in queues."
    )


def _serving_sections(layouts: list[Serving], stated: Stated, room: Room) -> Iterator[Section]:
    best, featured = min(layouts, key=merit), leading(layouts, room.featured)
    if room.details and best.completed:
        finding = (
            f"With {best.layout}, half of the requests served get a first token within "
            f"{latency(best.ttft_ms.p50)} and 99% within {latency(best.ttft_ms.p99)}. "
            f"Nine in ten are complete within {latency(best.e2e_ms.p90)}."
        )
        yield from (Section(LATENCY, [finding]), Section(LOAD))
    if best.tasks and (room.details or not best.tasks.are_conversations):
        yield Section(TASKS, [_task_answer(best)], [task_table(featured)] if room.details else [])
    if room.details:
        yield _work(best, featured, stated)
    if tables := fleet_tables(layouts):
        finding = (
            f"With {best.layout}, the run takes {amount(best.gpu_hours)} GPU-hours. A replica "
            "counts while it starts, serves or drains."
        )
        yield Section(FLEET, [finding], tables if room.details else [])
    if room.details and (phases := best.phase_shares()):
        longest = max(phases, key=lambda phase: phases[phase])
        finding = (
            f"With {best.layout}, {share(phases[longest])} of all latency is spent in {longest}, "
            f"and the GPUs are at work {share(best.busy)} of the time."
        )
        yield Section(TIME, [finding], [latency_table(featured), gpu_time_table(featured)])
