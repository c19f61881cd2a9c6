"""Divides a checkpoint of whole tensors among the target's model-parallel ranks: the reverse of joining."""

import copy
import dataclasses
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

from shardflow.checkpoint.experts import parse_expert
from shardflow.checkpoint.merging import PerRank, state_of_rank
from shardflow.checkpoint.model import ParameterGroup, Role, Tensor
from shardflow.checkpoint.pipeline import layer_prefix
from shardflow.checkpoint.rank_files import expert_file_name, expert_optimizer_file_name, layer_file_name
from shardflow.checkpoint.topology import Topology
from shardflow.checkpoint.values import Record
from shardflow.errors import CheckpointError, UsageError
from shardflow.formats.deepspeed import client_state
from shardflow.formats.deepspeed.architecture import saved_args
from shardflow.formats.deepspeed.checkpoint import DeepSpeedCheckpoint
from shardflow.formats.deepspeed.config import Config
from shardflow.formats.deepspeed.cutting import cut_tensors
from shardflow.formats.deepspeed.expert_groups import choose_experts, local_groups
from shardflow.formats.deepspeed.module import entries
from shardflow.formats.deepspeed.plain_optimizer import plain_optimizer
from shardflow.formats.deepspeed.recorded_rules import INFO, Recorded
from shardflow.formats.deepspeed.stages import choose_stages, is_unchanged, stage_groups
from shardflow.formats.deepspeed.target import ReshapeOptions, Target, is_muon
from shardflow.formats.torch_archive.writer import NewStorage
from shardflow.storage.base import Store
from shardflow.text import some

_DIMENSIONS = "checkpoint_parallel_dimensions"


def tp_of(source: DeepSpeedCheckpoint, options: ReshapeOptions) -> int:
    declared = options.ds_config.count("tensor_parallel", "autotp_size") if options.ds_config else None
    if declared and options.tp not in (None, declared):
        raise UsageError(f"--tp is {options.tp}, but --ds-config has an autotp_size of {declared}.")
    return options.tp or declared or source.topology.tp


@dataclasses.dataclass
class Rank:
    """A model-parallel rank as a checkpoint of its own, and its layer and expert files by name."""

    checkpoint: DeepSpeedCheckpoint
    tp_rank: int
    files: dict[str, Any]


class Division:
    """Makes every decision and refusal at once, and adds what the user should know to `target`."""

    def __init__(self, source: DeepSpeedCheckpoint, options: ReshapeOptions, target: Target, store: Store) -> None:
        self._source, self._target = source, target
        self._bases = source.ranks or [source]
        tp = tp_of(source, options)
        self.experts = choose_experts(source, options, tp, target)
        self.cut = cut_tensors(source, tp, self.experts, options.ds_config, target)
        trained = {name for group in source.groups for name in group.names if self.experts.is_on(name, 0)}
        numels = {name: shards[0].numel for (_, name, _), shards in self.cut.shards.items() if name in trained}
        self.pipeline = choose_stages(source, options, target, numels)
        self.topology = Topology(len(self.pipeline.starts) if self.pipeline else 1, tp, target.ranks)
        self._same_stages = is_unchanged(source.pipeline, self.pipeline)
        self._moves_state = bool(self.cut.anew or not self._same_stages or source.tp_replicas or self.experts.counts)
        self._refuse_unusable()
        self._reseeder = client_state.Reseeder(source.sources, store)
        self._buffers = list(
            dict.fromkeys(n for base in self._bases for n in base.model_state.get("buffer_names") or ())
        )
        self._by_name: dict[str, list[list[Tensor]]] = {}
        for (_, name, _), shards in self.cut.shards.items():
            self._by_name.setdefault(name, []).append(shards)
        self._padded_rows = next((self.cut.shapes[name][0] for name in source.rules.vocabularies), None)
        if source.shards and not self.cut.anew:
            self._padded_rows = None
        self._info = self._record()
        if source.rules.autotp and target.config is not None and tp != source.topology.tp:
            target.config = Config(target.config, "").updated({"tensor_parallel": {"autotp_size": tp}}).values

    def _refuse_unusable(self) -> None:
        source = self._source
        has_optimizer = any(base.model_state.get("optimizer") is not None for base in self._bases)
        if self._target.partitioned or (has_optimizer and self._moves_state):
            for base in self._bases:
                base.require_optimizer()
        if self.topology.tp != source.topology.tp and any(map(is_muon, source.groups)):
            raise CheckpointError(
                f"{source.url} was trained with Muon, which sorts its parameters by their shapes on each rank. "
                "Their order at another TP cannot be known. Keep the TP size."
            )
        if (source.stage == 3) != (self._target.stage == 3):
            listed = {name for name, _ in entries(state_of_rank(source.model_state["module"], 0))}
            if unlisted := [tensor.name for tensor in source.with_role(Role.MASTER) if tensor.name not in listed]:
                raise CheckpointError(
                    f"The state dict in {source.url} has no entry for {some(unlisted, 3)}: the model renames "
                    "its keys, so its weights cannot be moved to or from ZeRO stage 3. Keep the stage."
                )

    def _record(self) -> dict[str, Any] | None:
        """The new `universal_checkpoint_info`, if the old one no longer holds."""
        source, rules = self._source, self._source.rules
        recorded = Recorded(source.model_state, source.url)
        if not self.cut.anew and (source.shards or not recorded.is_stale(self.topology.tp, self._padded_rows)):
            return None
        info = recorded.rewritten(self.cut.splits, self.cut.shapes, self.topology.tp, rules.autotp)
        if self._padded_rows and rules.vocab_size:
            info |= recorded.vocabulary(rules.vocabularies, rules.vocab_size)
        if self._padded_rows and {"padded_vocab_size", "original_vocab_size"} & info.keys():
            info["padded_vocab_size"] = self._padded_rows
        return info

    def ranks(self) -> Iterator[Rank]:
        """In the order of their numbers."""
        for stage in range(self.topology.pp):
            for tp_rank in range(self.topology.tp):
                yield self._rank(stage, tp_rank)
        if self._reseeder.reseeded:
            self._target.notes.append("Each new model-parallel rank has random generators with a seed of its own.")
        if self._reseeder.failed:
            self._target.warnings.append(
                "A saved random generator is of no kind that torch makes, so new ranks share the state of old ones. "
                "Seed them again after loading."
            )

    def _rank(self, stage: int, tp_rank: int) -> Rank:
        source, old_tp = self._source, self._source.topology.tp
        old_stage, old_rank = stage % (len(self._bases) // old_tp), tp_rank % old_tp
        base = self._bases[old_stage * old_tp + old_rank]
        names = list(self._by_name)
        if self.pipeline:
            prefixes = set(self.pipeline.prefixes(stage))
            names = [name for name in names if layer_prefix(name) in prefixes and self.pipeline.is_on(name, stage)]
        rank = dataclasses.replace(
            source, stage=self._target.stage, experts=self.experts, ranks=[], shards={}, tensors={}
        )
        for shards in (shards for name in names for shards in self._by_name[name]):
            rank.add(shards[tp_rank])
        held = set(names)
        rank.aliases = {alias: name for alias, name in source.aliases.items() if name in held}
        numels = {tensor.name: tensor.numel for tensor in rank.tensors.values()}
        rank.groups = local_groups(self._groups(stage, base), self.experts, numels)
        rank.optimizer_state, rank.optimizer_wrapper = base.optimizer_state, base.optimizer_wrapper
        # DeepSpeed would load one rank's frozen experts over every other's.
        rank.has_all_frozen &= not any(parse_expert(tensor.name) for tensor in rank.with_role(Role.FROZEN))

        state = dict(self._reseeder.state(base.model_state, stage - old_stage, tp_rank - old_rank))
        state["mp_world_size"] = self.topology.pp * self.topology.tp
        if _DIMENSIONS in state:
            state[_DIMENSIONS] = {"pp_degree": self.topology.pp, "tp_degree": self.topology.tp}
        if self._info is not None:
            state[INFO] = self._info
        if self.pipeline or self.experts.counts:
            state["buffer_names"] = [name for name in self._buffers if name in held and self.experts.is_on(name, 0)]
            state["shared_params"] = rank.aliases
        if args := saved_args(state)[1]:
            ep = self.experts.ep if self.experts.counts else None
            state["args"] = client_state.updated_args(state["args"], self.topology, ep, self._padded_rows)
            if args.get("data_parallel_random_init") and state.get("rng_state"):
                state["rng_state"] = client_state.dealt_random_states(state["rng_state"], self.topology.dp)
        rank.model_state = state
        files = self._place_weights(rank, stage, tp_rank)
        if not self._target.partitioned and self._moves_state and (saved := state.get("optimizer")) is not None:
            state["optimizer"] = plain_optimizer(saved, rank, 0)
            for ep_rank in range(self.experts.ep if state.get("num_experts") else 0):
                name = expert_optimizer_file_name(ep_rank, stage * self.topology.tp + tp_rank)
                files[name] = {"optimizer": plain_optimizer(saved, rank, ep_rank)}
        return Rank(rank, tp_rank, files)

    def _groups(self, stage: int, base: DeepSpeedCheckpoint) -> list[ParameterGroup]:
        if self.pipeline is None:
            return self._target.groups
        return base.groups if self._same_stages else stage_groups(self._source.groups, self.pipeline, stage)

    def _place_weights(self, rank: DeepSpeedCheckpoint, stage: int, tp_rank: int) -> dict[str, Any]:
        """Fill in the rank's `module`, and return the files for what does not stand there."""
        state, pipeline, made = rank.model_state, self.pipeline, dict[str, Record]()

        def filled(contents: list[dict[str, Any]], prefix: str) -> Any:
            return self._filled(contents[tp_rank % len(contents)], prefix, tp_rank, made)

        layers = list(self.experts.counts)
        if pipeline is None:
            state["module"] = filled([state["module"]], "")
        else:
            prefixes = pipeline.prefixes(stage)
            layers = [layer for layer in layers if layer_prefix(layer) in prefixes]
            modules = {prefix: filled(pipeline.modules[prefix], prefix) for prefix in prefixes if layers}
            items = ((prefix + key, value) for prefix, module in modules.items() for key, value in module.items())
            state["module"] = OrderedDict(item for item in items if pipeline.is_on(item[0], stage)) or None
        if layers:
            state["num_experts"] = [self.experts.counts[layer] for layer in layers]
            return self._take_experts(state["module"], layers, stage, tp_rank)
        if self.experts.counts:
            state.pop("num_experts", None)
        if pipeline is None:
            return {}
        uses = {indices[0]: (pipeline.modules[prefix], prefix) for prefix, indices in pipeline.tied.items()}
        uses |= {index: (layer.contents, layer.prefix) for index, layer in pipeline.layers.items()}
        named_rank = tp_rank if pipeline.model_axis or self.topology.tp > 1 else None
        return {
            layer_file_name(index, named_rank): filled(*uses[index])
            for index in sorted(uses)
            if pipeline.stage_of(index) == stage
        }

    def _take_experts(self, module: dict[str, Any], layers: list[str], stage: int, tp_rank: int) -> dict[str, Any]:
        """A rank loads only the files with its own number, so each gets those of every expert that it may hold."""
        experts, files = self.experts, dict[str, Any]()
        held = {
            size: {experts.place(self.topology, dp_rank, tp_rank, size)[0] for dp_rank in range(self.topology.dp)}
            for size in set(experts.sizes.values())
        }
        for name in list(module):
            if expert := parse_expert(name):
                value, mp_rank = module.pop(name), stage * self.topology.tp + tp_rank
                if experts.rank_of(expert) in held[experts.sizes[expert.layer]]:
                    file = expert_file_name(layers.index(expert.layer), expert.number, mp_rank)
                    files.setdefault(file, {})[name] = value
        return files

    def _filled(self, template: Mapping[str, Any], prefix: str, tp_rank: int, made: dict[str, Record]) -> Any:
        """A state dict with this rank's tensors in place of the source's."""
        source = self._source
        result: Any = copy.copy(template)
        for key, value in template.items():
            name = source.aliases.get(f"{prefix}{key}", f"{prefix}{key}")
            if isinstance(value, dict) and not str(key).endswith("_extra_state"):
                result[key] = self._filled(value, f"{prefix}{key}.", tp_rank, made)
            elif name in source.missing and (source.stage == 3) != (self._target.stage == 3):
                del result[key]
            elif name in self._by_name and not (isinstance(value, PerRank) and not self.cut.anew):
                result[key] = made[name] = made.get(name) or self._weight(name, tp_rank)
        return result

    def _weight(self, name: str, tp_rank: int) -> Record:
        copies = {shards[tp_rank].role: shards[tp_rank] for shards in self._by_name[name]}
        tensor = next(copies[role] for role in (Role.WEIGHT, Role.MASTER, Role.FROZEN, Role.BUFFER) if role in copies)
        dtype = self._source.working_dtypes.get(name, tensor.dtype)
        if self._target.stage == 3 and tensor.role is not Role.BUFFER:
            return NewStorage(dtype).tensor([0])
        return NewStorage(dtype, tensor).tensor(tensor.shape)
