"""Checks that a DeepSpeed tag folder is one whole save, whatever its layout, and reports every finding.

A reader stops at the first kind of fault, and needs rules for some layouts. This needs neither, so it
completes a reader's message, and decides whether a folder is fit to be copied.
"""

import contextlib
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from shardflow.checkpoint.model import SourceFile, Sources
from shardflow.checkpoint.rank_files import RankFile, model_file_name, parse_rank_file
from shardflow.checkpoint.values import as_number
from shardflow.containers.torch_zip.reader import open_archives
from shardflow.errors import CheckpointError, UnsupportedError
from shardflow.findings import Code, Finding
from shardflow.formats.deepspeed.sequence_parallel import declares_sequence_ranks, has_sequence_ranks
from shardflow.formats.protocol import FileCheck
from shardflow.storage.base import Entry, Listing, Store
from shardflow.text import counted, natural_key, some
from shardflow.threads import in_parallel

_MOST_RANKS_LISTED = 100_000


@dataclass
class _File:
    """`facts` are what every file of one save must agree on."""

    name: str
    ranks: RankFile
    source: SourceFile
    problem: Finding | None = None
    facts: dict[str, Any] = field(default_factory=dict)
    needs_optimizer_files: bool = False
    needs_layer_files: bool = False
    declares_sequence_ranks: bool = False


class _Fault(NamedTuple):
    """A fault of the folder as a whole. `predicate` is the rest of a sentence that starts with the folder's URL."""

    code: Code
    predicate: str
    names: Sequence[str] = ()


def check_files(store: Store, folder: str, listing: Listing) -> FileCheck:
    entries = [listing.files[name] for name in sorted(listing.files, key=natural_key)]
    named = [(entry, ranks) for entry in entries if (ranks := parse_rank_file(entry.name))]
    files = in_parallel(lambda pair: _open(store, *pair), named)
    findings = [file.problem for file in files if file.problem]
    # A Universal checkpoint keeps the model files, and its state in `zero/`.
    faults = (
        [*_disagreements(files), *_absences(_without_sequence_ranks(files), "zero" in listing.folders)] if files else []
    )
    for code, predicate, names in faults:
        urls = tuple(store.url(posixpath.join(folder, name)) for name in names)
        findings.append(Finding(code, f"{store.url(folder)} {predicate}", files=urls))
    unreadable = {file.name for file in files if file.problem or not file.facts}
    check = FileCheck(findings, [file.source for file in files], unreadable, is_conclusive=True)
    if {finding.code for finding in findings} == {Code.MISSING} and not unreadable:
        held = sorted({file.ranks.dp_rank or 0 for file in files if file.ranks.kind == "optimizer"})
        check.weights_only = not held and any(file.ranks.kind == "model" and not file.ranks.mp_rank for file in files)
        check.one_nodes_ranks = bool(held) and held[-1] - held[0] == len(held) - 1
    return check


def _open(store: Store, entry: Entry, ranks: RankFile) -> _File:
    sources = Sources()
    file = _File(entry.name, ranks, SourceFile(entry.path, entry.size, entry.version))
    try:
        (archive,) = open_archives(store, [entry], sources)
    except UnsupportedError:
        return file
    except CheckpointError as error:
        file.problem = replace(error.findings[0], remedy="")
        return file
    file.source = sources.files[0]
    saved = f"{archive.saved_as}.pt"
    if parse_rank_file(saved) and _numbers(saved) != _numbers(entry.name):
        url = store.url(entry.path)
        message = f"{url} was saved as {saved}: files were renamed or swapped."
        file.problem = Finding(Code.UNREADABLE, message, files=(url,))
    with contextlib.suppress(LookupError, TypeError, AttributeError, CheckpointError):  # The reader names these.
        _note_facts(file, archive.value)
    return file


def _numbers(name: str) -> tuple[object, ...]:
    """A file's identity, whatever its prefix and zero padding."""
    return parse_rank_file(name), *map(int, re.findall("(?<![a-z0-9])[0-9]+", name))


def _note_facts(file: _File, value: Any) -> None:
    file.facts["ds_version"] = value.get("ds_version")
    if file.ranks.kind == "model":
        file.facts |= {key: value.get(key) for key in ("global_steps", "dp_world_size", "mp_world_size")}
        file.needs_optimizer_files = value.get("param_shapes") is not None
        file.needs_layer_files = "module" in value and value["module"] is None
        file.declares_sequence_ranks = declares_sequence_ranks(value)
    elif file.ranks.kind == "optimizer":
        saved = value["optimizer_state_dict"]
        inner = saved.get("base_optimizer_state") or saved["optimizer_state_dict"]
        states = inner if isinstance(inner, list) else inner["state"].values()
        steps = [step for state in states if (step := as_number(state.get("step"))) is not None]
        file.facts["the optimizer's step"] = int(max(steps)) if steps and max(steps) < 2**63 else None


def _stated(files: Iterable[_File], fact: str) -> dict[object, list[str]]:
    """The files' names by their value, the most common first."""
    names = defaultdict(list)
    for file in files:
        if isinstance(value := file.facts.get(fact), int | str):
            names[value].append(file.name)
    return dict(sorted(names.items(), key=lambda item: -len(item[1])))


def _disagreements(files: list[_File]) -> Iterator[_Fault]:
    for fact in dict.fromkeys(fact for file in files for fact in file.facts):
        if len(stated := _stated(files, fact)) > 1:
            shown = list(stated.items())[:4]
            values = "; ".join(f"{value} in {some(names, 3)}" for value, names in shown)
            named = [name for _, names in shown for name in names[:3]]
            yield _Fault(Code.MIXED, f"mixes files of different steps or runs: {fact} is {values}.", named)


def _size(files: list[_File], fact: str, seen: Iterable[int | None]) -> int:
    stated = next(iter(_stated(files, fact)), None)
    size = stated if isinstance(stated, int) and stated > 0 else max((rank or 0 for rank in seen), default=0) + 1
    return min(size, _MOST_RANKS_LISTED)


def _without_sequence_ranks(files: list[_File]) -> list[_File]:
    """Return a Ulysses job's files as those of plain data-parallel ranks, with one of its equal model files."""
    declared = any(file.declares_sequence_ranks for file in files)
    if list(_stated(files, "mp_world_size")) != [1] or not has_sequence_ranks((f.name for f in files), declared):
        return files
    kept = (file for file in files if file.ranks.dp_rank is not None or not file.ranks.mp_rank)
    return [replace(file, ranks=file.ranks._replace(mp_rank=0)) for file in kept]


def _absences(files: list[_File], has_own_state: bool) -> Iterator[_Fault]:
    dp = _size(files, "dp_world_size", (file.ranks.dp_rank for file in files))
    mp = _size(files, "mp_world_size", (file.ranks.mp_rank for file in files))
    by_kind = {kind: [file for file in files if file.ranks.kind == kind] for kind in ("model", "optimizer", "layer")}
    if has_own_state:  # shardflow also writes a Universal model file under the name that ZeRO-3 looks for.
        by_kind["model"] = [file for file in by_kind["model"] if file.ranks.dp_rank is None] or by_kind["model"]
    examples = {"model": model_file_name(None)}
    if any(file.needs_optimizer_files for file in files) and not has_own_state:
        examples["optimizer"] = "zero_pp_rank_0_mp_rank_00_optim_states.pt"
    examples |= {kind: by_kind[kind][0].name for kind in ("model", "optimizer") if by_kind[kind]}
    for kind, example in examples.items():
        present = Counter((file.ranks.dp_rank or 0, file.ranks.mp_rank) for file in by_kind[kind])
        count = dp if "zero_pp_rank" in example else 1
        wanted = (divmod(index, mp) for index in range(min(count * mp, len(present) + _MOST_RANKS_LISTED)))
        if missing := [_renumbered(example, *ranks) for ranks in wanted if ranks not in present]:
            yield _Fault(Code.MISSING, f"is missing {some(missing, 20)}.", missing)
        ranks = {file.name: (file.ranks.dp_rank or 0, file.ranks.mp_rank) for file in by_kind[kind]}
        if extra := [name for name, at in ranks.items() if at[0] >= count or at[1] >= mp]:
            predicate = f"was saved by {counted(dp * mp, 'rank')}, but also holds {some(extra)} from an older save."
            yield _Fault(Code.MIXED, predicate, extra)
        if twice := [name for name, at in ranks.items() if present[at] > 1]:
            yield _Fault(Code.MIXED, f"holds two files for one rank, so two saves were mixed: {some(twice)}.", twice)
    if any(file.needs_layer_files for file in files) and not (by_kind["layer"] or has_own_state):
        yield _Fault(Code.MISSING, "is missing its pipeline's layer files.")
    for pattern in (r"(?<=-model_)[0-9]+", r"(?<=expert_)[0-9]+", r"(?<=expp_rank_)[0-9]+"):
        if missing := list(_gaps({file.name: re.search(pattern, file.name) for file in files})):
            yield _Fault(Code.MISSING, f"is missing {some(missing, 20)}.", missing)


def _renumbered(example: str, dp_rank: int, mp_rank: int) -> str:
    name = re.sub(r"zero_pp_rank_[0-9]+", f"zero_pp_rank_{dp_rank}", example)
    return re.sub(r"mp_rank_[0-9]+", f"mp_rank_{mp_rank:02d}", name)


def _gaps(numbered: Mapping[str, re.Match[str] | None]) -> Iterator[str]:
    """Each layer has a file for every TP rank. Experts may differ in number by layer, but leave no gap."""
    series: dict[tuple[str, str], set[int]] = defaultdict(set)
    for name, match in numbered.items():
        if match:
            series[name[: match.start()], name[match.end() :]].add(int(match[0]))
    highest = max(map(max, series.values()), default=0)
    for (front, back), numbers in series.items():
        by_tp_rank = front.endswith("-model_")
        for number in range(min(highest if by_tp_rank else max(numbers), _MOST_RANKS_LISTED) + 1):
            if number not in numbers:
                yield f"{front}{number:0{2 if by_tp_rank else 1}d}{back}"
