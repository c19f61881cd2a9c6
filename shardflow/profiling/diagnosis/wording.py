"""Puts a cause into words: a title, the evidence with its cost, and a remedy."""

import dataclasses
import re
import shlex

from shardflow.profiling.diagnosis.culprits import MORE_WORK
from shardflow.profiling.diagnosis.ledger import Ledger
from shardflow.profiling.formatting import duration, percent, ranges, ranks_named, short_name
from shardflow.profiling.model import Cause, Episode
from shardflow.text import counted, format_size, some

#: What one rank does, and what several do.
_VERBS = {
    "data_loading": ("waits for its data loader", "wait for their data loaders"),
    "garbage_collection": ("collects garbage", "collect garbage"),
    "host_stall": ("stalls outside any operator", "stall outside any operator"),
    "computation": ("computes for longer than its peers", "compute for longer than their peers"),
    "blocking_copy": ("is blocked in copies or synchronisation", "are blocked in copies or synchronisation"),
    "memory_allocation": ("waits for memory to be allocated or freed", "wait for memory to be allocated or freed"),
    "launch_overhead": ("launches kernels more slowly than they run", "launch kernels more slowly than they run"),
    "launch_delay": ("waits for launched kernels to start", "wait for launched kernels to start"),
    "host_computation": ("computes on the host while the device idles", "compute on the host while the devices idle"),
}
_IN_STEP = "Call gc.disable() at the start, and gc.collect() on all ranks in the same step, every few hundred steps."
_REMEDIES = {
    "data_loading": "Give the loader more workers (num_workers, prefetch_factor), or prepare the data ahead of time.",
    "garbage_collection": f"{_IN_STEP} gc.freeze() after set-up makes each collection shorter.",
    "blocking_copy": "Copy from pinned memory with non_blocking=True, and keep .item() and .cpu() out of the step.",
    "memory_allocation": "Remove calls of empty_cache(). If memory is nearly full, use less, or set "
    "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
    "launch_overhead": "Launch fewer, larger kernels: use a larger batch, torch.compile or CUDA graphs. "
    "The profiler adds to this overhead, above all with shapes or stacks.",
    "launch_delay": "The host is not the cause. Look for another process on the device, or for work that the trace "
    "does not show. At its very start, that is work from before the profiler began.",
    "host_computation": "Move that work to the device or into the loader's workers, or overlap it with the step.",
}
_STACKS = "To see the function, record with with_stack=True."
_SAVING = re.compile(r"save|checkpoint", re.IGNORECASE)


def worded(cause: Cause, ledger: Ledger) -> Cause:
    everywhere = len(cause.steps) == len(set(ledger.steps))
    when = "" if everywhere else f" in step{'s' * (len(cause.steps) > 1)} {ranges(cause.steps)}"
    if everywhere and len(ledger.steps) > 1:
        when = " in every step"
    cost = f"{duration(cause.lost_ns)}, or {percent(cause.share_of_time, 1)} of the traced time"
    if cause.evidence.pattern != "all_ranks":
        text = [_measured(cause), f"The others wait, which costs {cost}."]
    elif cause.cause == "link":
        text = [_measured(cause), f"That costs {cost}."]
    elif cause.cause == "computation":
        text = [f"The extra time is {cost}."]
    elif len(cause.steps) > 1:
        text = [f"That takes {duration(cause.evidence.ns_per_step)} a step, and in all {cost}."]
    else:
        text = [f"That takes {cost}."]
    text.append(_where(cause.evidence.longest, len(cause.ranks) != 1 and len(ledger.ranks) > 1))
    if cause.evidence.tentative:
        text.append("Too few steps were traced to rule out chance.")
    title = _title(cause, ledger) + when
    remedy = "Record five steps or more to be sure. " * cause.evidence.tentative + _remedy(cause)
    return dataclasses.replace(cause, title=title, text=" ".join(filter(None, text)), remedy=remedy)


def _who(cause: Cause) -> str:
    hosts = f" on {some(map(short_name, cause.hosts), 3)}" if cause.hosts else ""
    return ranks_named(cause.ranks) + hosts


def _title(cause: Cause, ledger: Ledger) -> str:
    evidence = cause.evidence
    if cause.cause == "link":
        return f"The links between {_who(cause) if cause.ranks else 'all ranks'} are slow"
    if cause.cause == "pipeline_stage":
        return f"Pipeline stage {evidence.stage} ({ranks_named(cause.ranks)}) is heavier than the others"
    if cause.cause == "host":
        return f"Host {short_name(cause.hosts[0])} ({ranks_named(cause.ranks)}) is slower than the others"
    one, several = _VERBS[cause.cause]
    if evidence.pattern == "by_turns":
        return f"One rank after another {one}"
    if not cause.ranks:
        who = "Every rank" if len(ledger.ranks) == ledger.world_size else "Every traced rank"
        if len(ledger.ranks) == 1:
            who = "The process" if ledger.world_size == 1 else "The one traced rank"
        return f"{who} {'computes for longer than usual' if cause.cause == 'computation' else one}"
    return f"R{_who(cause)[1:]} {one if len(cause.ranks) == 1 else several}"


def _measured(cause: Cause) -> str:
    evidence = cause.evidence
    own, peers = duration(evidence.ns_per_step), duration(evidence.peers_ns_per_step or 0)
    if cause.cause == "link":
        is_shared = evidence.pattern == "all_ranks"
        if evidence.bus_bytes_per_s and evidence.peers_bus_bytes_per_s:
            own, peers = (f"{format_size(n)}/s" for n in (evidence.bus_bytes_per_s, evidence.peers_bus_bytes_per_s))
            beside = "in the other steps" if is_shared else "that of similar groups"
            return f"Their {evidence.activity} gets {own}, and {beside} {peers}."
        if is_shared:
            return f"Without waiting, their {evidence.activity} takes {own} longer than in the other steps."
        return f"Without waiting, their {evidence.activity} takes {own} a step, and that of similar groups {peers}."
    if evidence.stage_ns:
        others = [time for stage, time in enumerate(evidence.stage_ns) if stage != evidence.stage]
        spread = " to ".join(dict.fromkeys(map(duration, (min(others), max(others)))))
        return f"It computes for {own} a step, and the other stages for {spread}."
    subject = {"computation": "Computation", "launch_overhead": "The time between kernels"}.get(
        evidence.activity, "That"
    )
    text = f"{subject} takes {own}{' a step' * (len(cause.steps) > 1)}"
    text += f" there, and {peers if evidence.peers_ns_per_step else 'no time'} on the other ranks."
    if evidence.work_ratio is not None:
        amount = "the same" if abs(evidence.work_ratio - 1) < 0.02 else f"{evidence.work_ratio:g} times the"
        text += f" The matrix products have {amount} FLOPs."
    return text


def _where(longest: Episode | None, names_rank: bool) -> str:
    if longest is None or not (longest.inside or longest.after or longest.before):
        return ""
    places = {"in": longest.inside, "after": longest.after, "before": longest.before}
    listed = ", ".join(f"{word} {short_name(name)}" for word, name in places.items() if name)
    return f"The longest stretch is {duration(longest.duration_ns)}{f' on rank {longest.rank}' * names_rank}, {listed}."


def _remedy(cause: Cause) -> str:
    evidence = cause.evidence
    leave_out = ""
    if cause.blames_hosts and cause.hosts:
        names = shlex.quote(",".join(cause.hosts))
        leave_out = f" `shardflow relaunch --profile REPORT` leaves the host out, as does `--exclude-hosts {names}`."
    if cause.cause == "link" and evidence.pattern == "all_ranks":
        return "Look for other traffic on the network at that time, such as a checkpoint's upload or another job."
    if cause.cause == "computation" and evidence.pattern == "all_ranks":
        return "Look at what those steps add: an evaluation, longer batches, or the tuning of kernels after the start."
    if cause.cause == "link":
        return f"Run nccl-tests on these ranks, and check their network cards, NVLinks and cables.{leave_out}"
    if cause.cause == "pipeline_stage":
        return _better_split(cause)
    if evidence.activity == "computation":
        if evidence.suspects_hardware:
            doubt = "If the work is the same, look" if evidence.work_ratio is None else "Look"
            return f"{doubt} for throttling (`nvidia-smi -q -d PERFORMANCE`) and for other processes there.{leave_out}"
        sure = evidence.work_ratio is not None and evidence.work_ratio >= MORE_WORK
        check = "" if sure else "Compare the ranks' batches in those steps. "
        return (
            f"{check}Share the work out evenly: pack or sort the samples by length, so that ranks get as many tokens."
        )
    if cause.cause == "host":
        return f"Look for other processes on its CPUs, and at how the ranks are pinned to cores.{leave_out}"
    if cause.cause == "host_stall":
        return _stall_remedy(cause)
    own = " Check what differs there, such as its shard of the data or its disk." * (cause.cause == "data_loading")
    return _REMEDIES[cause.cause] + own * bool(cause.ranks)


def _stall_remedy(cause: Cause) -> str:
    longest = cause.evidence.longest or Episode(0, 0, 0, None, None, None)
    stacks = "" if longest.inside and ".py" in longest.inside else f" {_STACKS}"
    if _SAVING.search(longest.inside or ""):
        return "Save in the background, as torch.distributed.checkpoint.async_save does, or less often."
    if cause.evidence.pattern == "by_turns":
        return f"Python's garbage collector pauses ranks by turns like this. {_IN_STEP}{stacks}"
    if (longest.after or "").startswith("Optimizer."):
        return (
            f"After the optimizer, this is usually a save or logging: do it in the background, or less often.{stacks}"
        )
    return f"Look at what the program does at that point: I/O, logging, garbage collection or a lock.{stacks}"


def _better_split(cause: Cause) -> str:
    stage, times, starts = cause.evidence.stage, cause.evidence.stage_ns, cause.evidence.balanced_starts
    assert stage is not None and times and starts
    earlier, later = starts[stage] - stage, stage + 1 - [*starts, len(times)][stage + 1]
    moves = [
        f"{percent(min(share, 1), 1)} of its layers to {way} stages"
        for share, way in ((earlier, "earlier"), (later, "later"))
        if share >= 0.01
    ]
    return (
        f"Move {' and '.join(moves) or 'some of its layers to other stages'}, so that each of the "
        f"{counted(len(times), 'stage')} takes about {duration(sum(times) / len(times))}. "
        "`shardflow relaunch --profile REPORT` does so."
    )
