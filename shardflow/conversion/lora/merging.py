"""Builds the merged model: the base's tensors, with the adapter's whole tensors and then its layers applied."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from shardflow.checkpoint.dtypes import CASTABLE
from shardflow.checkpoint.model import Checkpoint, Role, Tensor
from shardflow.conversion.casts import kept_from_cast, named_tensors, quantized_tensors
from shardflow.conversion.dequantizing import quantization_of
from shardflow.conversion.joining import Combined, Joined
from shardflow.conversion.lora import beside, layers
from shardflow.conversion.lora.adapter import Adapter, find_adapter, is_embedding
from shardflow.conversion.lora.base_names import BaseNames, is_head
from shardflow.conversion.model_config import CONFIG, saved_config
from shardflow.conversion.translation import given_config
from shardflow.errors import CheckpointError, UnsupportedError, UsageError
from shardflow.options.formats import Export
from shardflow.text import counted, some
from shardflow.transfer.reading.filling import read_elements
from shardflow.transforms.operations import ADD_SCALED, CAST, derive
from shardflow.transforms.renaming import unpadded
from shardflow.transforms.schedule_free import for_evaluation
from shardflow.transforms.selection import names_after, passes

_GENERATES = re.compile(r".*(ForCausalLM|LMHeadModel|ForConditionalGeneration)")
_COMPARED_AT_ONCE = 1 << 20
_MERGED = "it goes into a weight that a LoRA layer is merged into"


def merged(joined: Joined, options: Export) -> Combined:
    """The first source holds the adapter. The second is the base, and without one the first holds that too."""
    return _Merge(joined, options).combined()


class _Merge:
    def __init__(self, joined: Joined, options: Export) -> None:
        self._joined, self._options = joined, options
        self._notes: list[str] = []
        self._warnings: list[str] = []
        for model in joined.models:
            model.require_masters()
        models = [for_evaluation(model, False, self._notes, self._warnings) for model in joined.models]
        self._source, self._base = models[0], models[-1]
        given = given_config(options, joined.members[0].source.options)
        data = given.data if given else {}
        own_config = json.dumps(data).encode() if "peft_type" in data else None
        self._adapter = adapter = find_adapter(self._source, joined.members[0].root, own_config)
        self._config = data if "model_type" in data else saved_config(self._base, joined.root)
        #: The base's tensors, and the merged model's so far, under every name that they have.
        self._stored = self._base_tensors(adapter)
        self._tensors = dict(self._stored)
        #: For each of those names, the sources' tensors that it is made of, each with its source's index.
        self._origins = {name: [(len(models) - 1, tensor.name)] for name, tensor in self._stored.items()}
        self._names = BaseNames(adapter, self._stored, self._config, self._base.url)
        self._changes: dict[str, Any] = {}

    def _base_tensors(self, adapter: Adapter) -> dict[str, Tensor]:
        base, settings = self._base, adapter.settings
        if base is self._source:
            tensors, remedy = adapter.model, "Give the model as it was before quantizing, with --base."
        else:
            tensors = {name: unpadded(base, tensor) for name, tensor in named_tensors(base).items()}
            remedy = "Give the unquantized model. `shardflow export --dtype bf16` makes one from FP8 or MXFP4."
        if base is self._source and not adapter.holds_base:
            named = settings.base_model_name_or_path
            example = f" Its adapter_config.json names {named}." if named else ""
            example += f" For the hub's, pass --base hf://{named}" * bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", named))
            raise UsageError(f"{base.url} holds an adapter without its base model. Give that with --base.{example}")
        codes = quantized_tensors(tensors) or [name for name, one in tensors.items() if one.dtype.startswith("float8")]
        if codes or quantization_of(self._config):
            shown = some(codes, 3) if codes else f"its {CONFIG} has a quantization_config"
            raise UnsupportedError(
                f"The base model in {base.url} is quantized ({shown}), so it takes no merge.\n{remedy}"
            )
        if own := [name for name in tensors if ".lora_" in name]:
            raise UsageError(f"--base {base.url} holds an adapter itself ({some(own, 2)}). Give the plain model.")
        if settings.changes_base and base is not self._source:
            raise UnsupportedError(
                f"The adapter in {self._source.url} has init_lora_weights {settings.init_lora_weights!r}, which also "
                "changed the base's weights.\nConvert it with path_initial_model_for_weight_conversion in PEFT's "
                "save_pretrained, or merge a training checkpoint that holds the base, without --base."
            )
        return tensors

    def combined(self) -> Combined:
        adapter = self._adapter
        tie = self._tied_names()
        if tie:
            self._tensors.setdefault(tie[1], self._stored[tie[0]])
            self._origins.setdefault(tie[1], list(self._origins[tie[0]]))
        self._before = dict(self._tensors)
        self._take_whole_tensors(tie)
        shares_weight = bool(tie) and self._are_equal(*(self._tensors[name] for name in tie or ()))
        self._dtypes = self._result_dtypes()
        adapted = self._apply_layers()
        for name, tensor in self._tensors.items():
            if name not in adapted and tensor != self._before.get(name) and tensor.dtype != self._dtypes[name]:
                self._tensors[name] = derive(CAST, [tensor], self._dtypes[name], tensor.shape)
        if tie:
            both = adapter.settings.ensure_weight_tying and adapted >= set(tie)
            self._settle_tie(*tie, stays=shares_weight and (both or not adapted & set(tie)))
        self._changes |= beside.changes_for_classifier(self._config, adapter.settings, self._tensors, self._warnings)
        self._explain(adapted)
        return self._model()

    def _read(self, tensor: Tensor, start: int, stop: int) -> NDArray[np.uint8]:
        return read_elements(self._source.sources, tensor, start, stop, self._joined.root)[0]

    def _are_equal(self, one: Tensor, other: Tensor) -> bool:
        if (one.dtype, one.shape) != (other.dtype, other.shape):
            return False
        spans = ((at, min(at + _COMPARED_AT_ONCE, one.numel)) for at in range(0, one.numel, _COMPARED_AT_ONCE))
        return one.pieces == other.pieces or all(
            np.array_equal(self._read(one, *span), self._read(other, *span)) for span in spans
        )

    def _tied_names(self) -> tuple[str, str] | None:
        """Return the embedding and the output head, if the base ties them. The head need not be stored."""
        stored, config, adapter = self._stored, self._config, self._adapter
        inputs = [name for name in stored if is_embedding(name) and not is_head(name)]
        heads = list(filter(is_head, stored))
        stated = [part.get("tie_word_embeddings") for part in (config, config.get("text_config") or {})]
        if len({stored[name] for name in inputs}) != 1 or len(heads) > 1:
            return None
        if heads:
            is_tied = stored[heads[0]] == stored[inputs[0]] or next((s for s in stated if s is not None), False)
            return (inputs[0], heads[0]) if is_tied else None
        named = filter(is_head, (*adapter.saved, *adapter.trained, *(f"{module}.weight" for module in adapter.layers)))
        generates = adapter.settings.task_type in ("", "CAUSAL_LM", "SEQ_2_SEQ_LM") and any(
            _GENERATES.fullmatch(str(name)) for name in config.get("architectures") or ()
        )
        head = next(named, "lm_head.weight" if generates or adapter.settings.task_type == "CAUSAL_LM" else None)
        return (inputs[0], self._names.new(head)) if head and stated[0] is not False else None

    def _name_for(self, name: str) -> str:
        return self._names.find(name) or self._names.new(name)

    def _take_whole_tensors(self, tie: tuple[str, str] | None) -> None:
        """A trained tensor changes every name that shares it. A copy in `modules_to_save` changes only its own."""
        adapter = self._adapter
        resized = {
            name: tensor
            for name, tensor in adapter.model.items()
            if is_embedding(name) and self._tensors.get(self._name_for(name), tensor).shape != tensor.shape
        }
        trained, saved = (
            {self._name_for(n): t for n, t in one.items()} for one in (resized | adapter.trained, adapter.saved)
        )
        for name in sorted(trained.keys() - self._tensors.keys()):
            # A base's files leave out the second name of a tied tensor, such as BERT's decoder.bias.
            twins = (tensor for other, tensor in trained.items() if other in self._tensors)
            if not any(self._are_equal(trained[name], twin) for twin in twins):
                raise self._names.another_base(f"it holds {name}, which that model lacks")
            self._drop([(0, trained.pop(name).name)], "it is tied to another of the adapter's tensors")
        followers: dict[str, Tensor] = {}
        for name, tensor in trained.items():
            shared = (other for other, one in self._tensors.items() if one == self._tensors[name])
            followers |= dict.fromkeys((*shared, *(tie if tie and name in tie else ())), tensor)
        if tie and adapter.settings.ensure_weight_tying and tie[0] in saved:
            saved.setdefault(tie[1], saved[tie[0]])
        for name, tensor in (followers | trained | saved).items():
            old = self._before.get(name, tensor)
            may_grow = name in saved or is_embedding(name) or is_embedding(name.replace(".bias", ".weight"))
            if old.shape != tensor.shape and not (may_grow and old.shape[1:] == tensor.shape[1:] and tensor.numel):
                shapes = f"{list(tensor.shape)}, and that model's {list(old.shape)}"
                raise self._names.another_base(f"its {name} has the shape {shapes}")
            if old.shape != tensor.shape and is_embedding(name):
                self._changes |= beside.changed_text_settings(self._config, vocab_size=tensor.shape[0])
            self._tensors[name], self._origins[name] = tensor, [(0, tensor.name)]

    def _result_dtypes(self) -> dict[str, str]:
        """A result is rounded once, straight to the type that it is written in. Without --dtype that is the base's."""
        options, usual = self._options, self._base.precision
        dtypes = {
            name: self._before[name].dtype if name in self._before else usual if one.dtype in CASTABLE else one.dtype
            for name, one in self._tensors.items()
        }
        if not options.dtype:
            return dtypes
        typed = {name: replace(tensor, name=name, dtype=dtypes[name]) for name, tensor in self._tensors.items()}
        kept = kept_from_cast(typed, self._config, options.dtype, (), [], [])
        if options.keep_dtype:
            exported = names_after(options.rename, typed)
            kept |= {name for name in typed if passes(exported[name], options.keep_dtype, ())}
        return {name: own if name in kept or own not in CASTABLE else options.dtype for name, own in dtypes.items()}

    def _apply_layers(self) -> set[str]:
        """Return the names of the tensors that are computed."""
        adapter, names, adapted = self._adapter, self._names, set()
        targets = {module: self._name_for(f"{module}.weight") for module in adapter.layers}
        if lacking := [name for name in targets.values() if name not in self._tensors]:
            raise names.another_base(f"it adapts {some(lacking, 3)}, which that model lacks")
        weights = {module: self._tensors[name] for module, name in targets.items()}
        transposed = layers.transposed_layers(adapter, weights, self._config)
        for module, layer in adapter.layers.items():
            name, weight = targets[module], replace(weights[module], name=targets[module])
            if not layers.fits(weight, layer, module in transposed) or weight.dtype not in CASTABLE:
                wanted = list(layers.update_shape(layer))[:: -1 if module in transposed else 1]
                raise names.another_base(f"it needs {name} to be {wanted}, and not {weight.dtype} {list(weight.shape)}")
            self._tensors[name] = layers.merged_weight(
                weight, layer, module in transposed, self._dtypes[name], self._read
            )
            self._origins[name] += [(0, tensor.name) for tensor in layer.tensors if tensor is not layer.bias]
            adapted.add(name)
            if layer.bias:
                if (bias := names.find(f"{module}.bias")) is None or self._tensors[bias].shape != layer.bias.shape:
                    raise names.another_base(f"it has lora_bias, and that model has no {module}.bias to add it to")
                inputs = [self._tensors[bias], layer.bias]
                self._tensors[bias] = derive(
                    ADD_SCALED, inputs, self._dtypes[bias], layer.bias.shape, scale=layer.scale
                )
                self._origins[bias].append((0, layer.bias.name))
                adapted.add(bias)
        return adapted

    def _settle_tie(self, embedding: str, head: str, stays: bool) -> None:
        tensors = self._tensors
        if all(tensors[name] == self._before[name] for name in (embedding, head)) or stays:
            if head not in self._stored:
                self._drop_copy(head, embedding)
                del tensors[head]
            elif self._stored[head] == self._stored[embedding]:
                self._drop_copy(head, embedding)
                tensors[head], self._origins[head] = tensors[embedding], self._origins[embedding]
            return
        if self._config.get("is_encoder_decoder"):
            raise _shared(self._source, [embedding, head])
        self._changes |= beside.changed_text_settings(self._config | self._changes, tie_word_embeddings=False)
        self._warnings.append(
            f"The base ties {head} to {embedding}, and the adapter trained them apart. Both are written, and {CONFIG} "
            "unties them, so that the result computes what was trained."
        )

    def _drop_copy(self, head: str, embedding: str) -> None:
        own = set(self._origins.pop(head)) - set(self._origins[embedding])
        self._drop(own, f"it is tied to {embedding}, which is written")

    def _drop(self, origins: Iterable[tuple[int, str]], reason: str) -> None:
        for index, name in origins:
            self._joined.models[index].account.drop([name], reason)

    def _explain(self, adapted: set[str]) -> None:
        adapter, last = self._adapter, len(self._joined.models) - 1
        for index, name in (origin for one in adapted for origin in self._origins.get(one, ())):
            self._joined.models[index].account.compute([name], _MERGED)
        used = {origin for origins in self._origins.values() for origin in origins}
        replaced = {(last, tensor.name) for tensor in self._stored.values()} - used
        self._drop(replaced, "the adapter has a tensor of its own in its place")
        self._drop(((0, tensor.name) for tensor in adapter.others), "it belongs to another adapter")
        self._drop({(0, tensor.name) for tensor in adapter.originals} - used, "modules_to_save has its trained copy")
        if last:
            unused = {(0, tensor.name) for tensor in adapter.model.values()} - used
            self._drop(unused, "it is the checkpoint's copy of the base model, and --base is used in its place")
            if adapter.holds_base:
                self._warnings.append(
                    f"{self._source.url} holds a base model too, and --base is used in its place. Leave --base out "
                    "if the run changed those weights."
                )
        for file in self._source.side_files:
            if file.path.rpartition("/")[2].startswith("adapter_"):
                self._source.account.drop_file(file.path, "the adapter is merged into the model")
        if adapter.others:
            others = some((tensor.name for tensor in adapter.others), 2)
            self._warnings.append(f"Only the adapter called default is merged. Others are left out: {others}.")
        whole = sum(origins[0][0] == 0 for origins in self._origins.values()) if last else len(adapter.saved)
        note = f"The adapter is merged into {counted(len(adapter.layers), 'weight')} of {self._base.url}"
        self._notes.append(note + (f", and replaces or adds {counted(whole, 'tensor')}." if whole else "."))

    def _model(self) -> Combined:
        base, tensors, stored = self._base, self._tensors, self._stored
        # transformers 4 takes a file for the inner model's or the whole model's, and only the whole one has a head.
        prefix = self._names.extra if tensors.keys() - stored.keys() else ""
        model = Checkpoint(
            format=base.format,
            url=self._source.url,
            sources=base.sources,
            native=None,
            side_files=beside.side_files(self._source, base, self._notes),
            warnings=self._source.warnings,
            architecture=base.architecture,
            has_model_order=base.has_model_order,
            config_changes=self._changes if self._config else {},
            tag=self._source.tag,
            described_in="" if base is self._source else self._joined.members[1].root.url(),
        )
        sharing: dict[str, list[str]] = defaultdict(list)
        for name in stored:
            sharing[stored[name].name].append(name)
        for names in sharing.values():
            if len({tensors[name] for name in names if not is_head(name)}) > 1:
                raise _shared(self._source, names)
        new_names = {name: prefix * (name in stored) + name for name in tensors}
        for name, tensor in tensors.items():
            first = sharing[stored[name].name][0] if name in stored else name
            if first != name and tensors[first] == tensor:
                model.aliases[new_names[name]] = new_names[first]
            else:
                role = Role.BUFFER if tensor.role is Role.BUFFER else Role.WEIGHT
                model.add(replace(tensor, name=new_names[name], role=role))
        differing = {(at, name) for at, one in enumerate(self._joined.models) for name in one.differing}
        origins = {new_names[name]: own for name, own in self._origins.items()}
        model.differing = [name for name, own in origins.items() if differing.intersection(own)]
        return Combined(model, self._notes, self._warnings, origins)


def _shared(source: Checkpoint, names: list[str]) -> CheckpointError:
    return UnsupportedError(
        f"The adapter in {source.url} trained {some(names)} apart, but they are one tensor in the base model, and "
        "its config cannot untie them.\nLoad the adapter with PEFT, and leave it unmerged."
    )
