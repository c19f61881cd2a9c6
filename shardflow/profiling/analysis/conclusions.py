"""Writes the conclusions at the top of a report: the causes of lost time, and then where the rest of the time goes."""

import statistics
from collections import defaultdict
from collections.abc import Iterator

from shardflow.profiling.diagnosis.outliers import FEWEST_STEPS
from shardflow.profiling.formatting import duration, percent, ranks_named, short_name, signed
from shardflow.profiling.model import Cause, Comparison, Finding, Report, Straggler
from shardflow.text import counted, format_size, some

_CAUSES_TOLD, _STRAGGLERS_TOLD = 5, 3
# Idle time or exposed communication beyond this share of a step is called a problem.
_MUCH = 0.2
_SLOW_STEP = 1.5
_NEARLY_FULL = 0.9
_IDLE = {
    "data_loading": "in the data loader",
    "garbage_collection": "collecting garbage",
    "blocking_copy": "in copies or synchronisation",
    "memory_allocation": "allocating memory",
    "launch_overhead": "in gaps of under a millisecond",
    "launch_delay": "waiting for launched kernels to start",
    "host_computation": "in the host's operators",
    "host_stall": "in longer gaps with no operator",
}


def findings(report: Report, compared: bool) -> list[Finding]:
    """`compared` says whether any collective was found on two ranks."""
    found = [*_stragglers(report, compared), *_slow_step(report), *_memory(report)]
    if any(rank.reliable_steps for rank in report.typical_ranks):  # Otherwise every share of a step would be wrong.
        found += [*_communication(report), *_waiting(report), *_idle(report), *_computation(report)]
    found.sort(key=lambda finding: ("problem", "note", "fine").index(finding.level))
    found = [*_causes(report), *found]
    return [_baseline(report, report.baseline), *found] if report.baseline else found


def _has_kernels(report: Report) -> bool:
    return any(rank.has_device_events for rank in report.typical_ranks)


def _is_reliable(report: Report) -> bool:
    return any(rank.complete and rank.reliable_steps for rank in report.ranks)


def _causes(report: Report) -> Iterator[Finding]:
    for cause in report.causes[:_CAUSES_TOLD]:
        yield Finding("problem", cause.title, cause.text, cause.remedy)
    if rest := report.causes[_CAUSES_TOLD:]:
        text = f"The largest costs {duration(rest[0].lost_ns)}. report.json lists them all."
        yield Finding(
            "problem", f"{counted(len(rest), 'smaller cause')} {'was' if len(rest) == 1 else 'were'} found too", text
        )
    if not _is_reliable(report):
        yield Finding("note", "No cause can be named", "The traces lack events in every step, as the warnings say.")


def _stragglers(report: Report, compared: bool) -> Iterator[Finding]:
    """The stragglers that no cause explains, or else whether there could be one."""
    blamed = {rank for cause in report.causes for rank in cause.ranks}
    late = [one for one in report.stragglers if one.rank not in blamed]
    for one in late[:_STRAGGLERS_TOLD]:
        yield _straggler(report, one)
    if rest := late[_STRAGGLERS_TOLD:]:
        yield Finding(
            "problem",
            f"{counted(len(rest), 'more rank')} {'is' if len(rest) == 1 else 'are'} late too",
            f"The others also wait for {ranks_named(one.rank for one in rest)}, "
            f"by up to {duration(rest[0].cost_ns_per_step)} a step.",
        )
    # Batches of uneven length make another rank the last in each step, and no rank a straggler.
    is_explained = any(one.ranks or one.cause != "computation" for one in _causes_of_waiting(report))
    if late or is_explained or report.world_size == 1 or not _is_reliable(report):
        return
    steps = max(len(rank.reliable_steps) for rank in report.ranks)
    if len(report.ranks) == 1 or not (compared or report.per_step.waiting_ns):
        reason = "That takes the same collectives in the traces of two or more ranks."
        yield Finding("note", "Stragglers cannot be judged", reason)
    elif steps < FEWEST_STEPS:
        text = f"In {counted(steps, 'step')}, only a rank that is very late stands out from chance, and none is."
        yield Finding("note", "Too few steps to tell whether a rank is slow", text, "Record five steps or more.")
    else:
        among = " among those traced" if report.missing_ranks else ""
        yield Finding(
            "fine", "No clear straggler", f"No rank{among} keeps its group waiting more than chance explains."
        )


def _causes_of_waiting(report: Report) -> list[Cause]:
    return [cause for cause in report.causes if cause.evidence.pattern != "all_ranks"]


def _straggler(report: Report, one: Straggler) -> Finding:
    rank = next(rank for rank in report.ranks if rank.rank == one.rank)
    others = "The others" if len(one.group) == report.world_size else f"Its group ({ranks_named(one.group)})"
    when = f"It is late in {one.late_steps:,} of {one.compared_steps:,} steps."
    if one.compared_steps == 1:
        when = "Only one step was traced, so this may be chance."
    cause = ""
    if 2 * one.extra_computation_ns_per_step >= max(one.cost_ns_per_step, 2 * one.extra_idle_ns_per_step):
        cause = (
            f" It computes {duration(one.extra_computation_ns_per_step)} longer than they do: "
            "look for more work, or slower hardware."
        )
    elif 2 * one.extra_idle_ns_per_step >= one.cost_ns_per_step:
        cause = (
            f" It is idle {duration(one.extra_idle_ns_per_step)} longer than they are: "
            "look at its host, such as data loading or logging."
        )
    return Finding(
        "problem",
        f"Rank {one.rank}{f' on {short_name(rank.host)}' if rank.host else ''} holds the others up",
        f"{others} wait{'' if others == 'The others' else 's'} {duration(one.cost_ns_per_step)} a step for it in "
        f"collectives, which is {percent(one.share_of_step, 1)} of the step. {when}{cause}",
    )


def _communication(report: Report) -> Iterator[Finding]:
    """Waiting is left out of the share, since the rank that comes late causes it and not the network."""
    steps, step = report.typical_steps, report.per_step.step_ns
    total = sum(one.communication_ns for one in steps) / len(steps)
    hidden = sum(one.overlap_ns for one in steps) / len(steps)
    if not total:
        if _is_reliable(report):
            text = "If it runs under other names, add them with --communication."
            yield Finding("note", "No communication time", text)
        return
    waited = report.per_step.waiting_ns
    left = max(total - hidden - waited, 0)
    text = f"Ranks spend {duration(total)} a step in communication. Computation hides {percent(hidden, total)} of that"
    text += f", and {percent(waited, total)} is waiting for other ranks" * bool(waited)
    text += f", which leaves {duration(left)}."
    if report.missing_ranks:
        text += " Waiting for the ranks that have no trace cannot be told from the transfers."
    times: dict[str, int] = defaultdict(int)
    for row in report.collectives:
        times[row.type] += row.time_ns
    if len(times) > 1 and any(times.values()):
        longest = max(times, key=lambda kind: times[kind])
        text += (
            f" The longest type is {longest}, with {percent(times[longest], sum(times.values()))} of the calls' time."
        )
    share = left / (step or 1)
    title = f"Transfers that nothing hides take {percent(share, 1)} of a step"
    yield Finding("problem" if share > _MUCH else "note" if share > _MUCH / 4 else "fine", title, text)


def _waiting(report: Report) -> Iterator[Finding]:
    waited, step = report.per_step.waiting_ns, report.per_step.step_ns
    if waited > _MUCH / 4 * step and not (report.stragglers or _causes_of_waiting(report)):
        text = f"That is {duration(waited)} a step. No rank stands out: look for jitter, or a pipeline's bubbles."
        yield Finding("note", f"Ranks wait for each other for {percent(waited, step)} of a step", text)


def _idle(report: Report) -> Iterator[Finding]:
    steps = report.typical_steps
    idle = sum(step.idle_ns for step in steps) / len(steps)
    share = idle / (report.per_step.step_ns or 1)
    if share <= _MUCH / 4 or not _is_reliable(report):
        return
    if _has_kernels(report):
        title = f"The device is idle for {percent(share, 1)} of a step"
    else:
        title = f"{percent(share, 1)} of a step is outside operators and collectives"
    times = {
        words: sum(rank.activities_ns.get(activity, 0) for rank in report.typical_ranks) / report.rank_steps
        for activity, words in _IDLE.items()
    }
    parts = [
        f"{duration(ns)} {words}" for words, ns in sorted(times.items(), key=lambda one: -one[1]) if ns > idle / 20
    ]
    text = f"That is {duration(idle)} a step." + f" The mean rank spends {some(parts)}." * bool(parts)
    yield Finding("problem" if share > _MUCH and not report.causes else "note", title, text)


def _memory(report: Report) -> Iterator[Finding]:
    peaks = [(rank.memory, rank.rank) for rank in report.ranks if rank.memory and rank.memory.on_device]
    if not peaks:
        return
    memory, rank = max(peaks, key=lambda peak: peak[0].peak_allocated_bytes)
    reserved = memory.peak_reserved_bytes or memory.peak_allocated_bytes
    title = f"Memory peaks at {format_size(memory.peak_allocated_bytes)}"
    title += f" of the device's {format_size(memory.capacity_bytes)}" if memory.capacity_bytes else ""
    text = f"That is on rank {rank}, where torch's allocator reserves up to {format_size(reserved)}."
    if memory.capacity_bytes and reserved > _NEARLY_FULL * memory.capacity_bytes:
        yield Finding("note", title, f"{text} The device is nearly full.")
    else:
        yield Finding("fine" if memory.capacity_bytes else "note", title, text)


def _slow_step(report: Report) -> Iterator[Finding]:
    times: dict[int, list[int]] = defaultdict(list)
    for step in report.typical_steps:
        times[step.step].append(step.step_ns)
    typical = {number: statistics.median(values) for number, values in times.items()}
    slowest, usual = max(typical, key=lambda number: typical[number]), statistics.median(typical.values())
    is_explained = any(slowest in cause.steps and len(cause.steps) < len(typical) for cause in report.causes)
    if not is_explained and len(typical) > 2 and typical[slowest] > _SLOW_STEP * usual:
        text = f"It takes {duration(typical[slowest])}, and the median step {duration(usual)}."
        yield Finding("note", f"Step {slowest} is much slower than the rest", text)


def _computation(report: Report) -> Iterator[Finding]:
    if not report.kernels or not report.per_step.kernels_ns:
        return
    top, noun = report.kernels[0], "kernel" if _has_kernels(report) else "operator"
    text = f"The longest {noun} is {short_name(top.name)}, with {duration(top.ns_per_step)} a step."
    if not _has_kernels(report):
        text += " No device events were read, so the host's operators count."
    if rates := [rank.matrix_products.tflops_per_s for rank in report.typical_ranks if rank.matrix_products]:
        where = " on the median rank" * (len(rates) > 1)
        text += f" Matrix products reach {statistics.median(rates):.4g} TFLOP/s{where}."
    yield Finding(
        "note", f"Computation takes {percent(report.per_step.kernels_ns, report.per_step.step_ns)} of a step", text
    )


def _baseline(report: Report, comparison: Comparison) -> Finding:
    before, change = comparison.before.step_ns, comparison.difference
    parts = {
        "kernels": change.kernels_ns,
        "transfers": change.transfers_ns,
        "waiting": change.waiting_ns,
        "idle time": change.idle_ns,
    }
    way = 1 if change.step_ns >= 0 else -1
    order = sorted(parts, key=lambda name: -way * parts[name])
    text = f"It went from {duration(before)} to {duration(report.per_step.step_ns)}: "
    text += ", ".join(f"{name} {signed(parts[name])}" for name in order) + "."
    if abs(change.step_ns) <= 0.01 * before:
        return Finding("fine", "A step takes as long as in the baseline", text)
    changes = {"kernels": comparison.kernels, "transfers": comparison.collectives}.get(order[0], [])
    if most := next((one for one in changes if way * (one.after_ns - one.before_ns) > 0), None):
        text += f" The largest change is {short_name(most.name)}, {signed(most.after_ns - most.before_ns)}."
    title = (
        f"A step takes {duration(abs(change.step_ns))} ({percent(abs(change.step_ns), before)}) "
        f"{'longer' if way > 0 else 'less'} than in the baseline, above all in {order[0]}"
    )
    return Finding("problem" if way > 0 else "fine", title, text)
