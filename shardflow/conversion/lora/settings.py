"""What an `adapter_config.json` says about the merge. A setting that could change it and is not covered is refused."""

import math
import re
from typing import Annotated, Any

import msgspec

from shardflow.errors import CheckpointError, UnsupportedError
from shardflow.settings.files import parse_document
from shardflow.text import some

_USE_PEFT = "Merge it with PEFT's merge_and_unload."
#: These describe the adapter, or how it was trained. None changes what its tensors mean.
_WITHOUT_EFFECT = frozenset(
    {
        *("peft_type", "peft_version", "auto_mapping", "revision", "inference_mode", "runtime_config", "lora_dropout"),
        *("layers_pattern", "megatron_core", "qalora_group_size", "modules_to_tie", "target_modules_to_tie"),
        *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
    }
)
#: Any other way to initialize an adapter, such as PiSSA, also subtracts from the base's weights.
_LEAVE_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal", "nora")
_CHANGE_THE_BASE = re.compile(r"pissa(_niter_\d+)?|olora|corda|astra|loftq|lora_ga")
_Rank = Annotated[int, msgspec.Meta(gt=0)]


class Settings(msgspec.Struct):
    """The fields have PEFT's names. It has no default for `r` and `lora_alpha`, since a guess would scale wrongly."""

    r: _Rank
    lora_alpha: float
    use_rslora: bool = False
    use_dora: bool = False
    lora_bias: bool = False
    fan_in_fan_out: bool = False
    ensure_weight_tying: bool = False
    rank_pattern: dict[str, _Rank] = {}
    alpha_pattern: dict[str, float] = {}
    bias: str = "none"
    modules_to_save: list[str] = []
    target_modules: str | list[str] = []
    exclude_modules: str | list[str] = []
    layers_to_transform: int | list[int] | None = None
    init_lora_weights: bool | str = True
    task_type: str = ""
    base_model_name_or_path: str = ""

    def rank_of(self, module: str) -> int:
        return int(_by_pattern(self.rank_pattern, module, self.r))

    def scale_of(self, module: str) -> float:
        rank = self.rank_of(module)
        return _by_pattern(self.alpha_pattern, module, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    def saves(self, name: str) -> bool:
        """Whether a tensor lies in one of `modules_to_save`."""
        return any(f"{module}." in name for module in self.modules_to_save)

    def targets(self, module: str) -> bool:
        """Whether PEFT surely puts a LoRA layer on this module."""
        if self.layers_to_transform is not None or self.saves(f"{module}."):
            return False
        return _selects(self.target_modules, module) and not _selects(self.exclude_modules, module)

    @property
    def changes_base(self) -> bool:
        return self.init_lora_weights not in _LEAVE_THE_BASE


def _by_pattern(values: dict[str, int] | dict[str, float], module: str, otherwise: float) -> float:
    return next((value for key, value in values.items() if re.match(rf"(.*\.)?({key})$", module)), otherwise)


def _selects(modules: str | list[str], module: str) -> bool:
    if isinstance(modules, str):
        return bool(re.fullmatch(modules, module))
    return any(f".{module}".endswith(f".{ending}") for ending in modules)


def refuse_other_kind(data: dict[str, Any], where: str) -> None:
    if data.get("peft_type") != "LORA":
        raise UnsupportedError(
            f"{where} has peft_type {data.get('peft_type')!r}, and --merge-lora covers only LORA.\n{_USE_PEFT}"
        )


def settings_data(config: bytes, where: str) -> dict[str, Any]:
    data = parse_document(config, "adapter_config.json").data
    if not isinstance(data, dict):
        raise CheckpointError(f"{where} is not a JSON object. Restore it from another copy.")
    return data


def read_settings(config: bytes, where: str) -> Settings:
    """`where` names the file for messages. PEFT writes every setting that it knows, so an empty one is ignored."""
    data = settings_data(config, where)
    refuse_other_kind(data, where)
    given = {key: value for key, value in data.items() if value is not None}
    uncovered = [key for key in given if given[key] and key not in {*_WITHOUT_EFFECT, *Settings.__struct_fields__}]
    start = given.get("init_lora_weights")
    if start not in _LEAVE_THE_BASE and not _CHANGE_THE_BASE.fullmatch(str(start).lower()):
        uncovered.append(f"init_lora_weights to {start!r}")
    if uncovered:
        raise UnsupportedError(f"{where} sets {some(uncovered)}, which --merge-lora does not cover.\n{_USE_PEFT}")
    try:
        settings = msgspec.convert(given, Settings)
        for pattern in (*settings.rank_pattern, *settings.alpha_pattern):
            re.compile(f"({pattern})")
        for modules in (settings.target_modules, settings.exclude_modules):
            _selects(modules, "")
    except (msgspec.ValidationError, re.error) as error:
        raise CheckpointError(f"{where} is not valid: {error}. Restore it from another copy.") from None
    return settings
