"""The settings of a DeepSpeed config that decide where bytes go."""

import copy
import difflib
from dataclasses import dataclass
from typing import Any

from shardflow.errors import UsageError

DEFAULT_SUB_GROUP_SIZE = 1_000_000_000
_ZERO = "zero_optimization"
_LAYOUT_KEYS = ("stage", "round_robin_gradients", "parameter_alignment", "sub_group_size", "offload_optimizer")
_WORDS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


@dataclass(frozen=True)
class Config:
    """A config's content. The Trainer's `"auto"` counts as not set."""

    values: dict[str, Any]
    origin: str

    @classmethod
    def from_user(cls, values: Any, origin: str) -> "Config":
        """A misspelt layout key is refused: once it is corrected, the job would load another layout."""
        if not isinstance(values, dict):
            raise UsageError(f"--ds-config: {origin} must hold a JSON object.")
        zero = values.get(_ZERO, {})
        if not isinstance(zero, dict | bool):
            raise UsageError(f"{origin}: {_ZERO} must be an object, not {zero!r}.")
        for section, known in ((values, (_ZERO,)), (zero if isinstance(zero, dict) else {}, _LAYOUT_KEYS)):
            for key in section.keys() - known:
                if close := difflib.get_close_matches(key.strip().lower(), known, cutoff=0.85):
                    raise UsageError(f"{origin}: DeepSpeed has no setting {key!r}. Did you mean {close[0]}?")
        return cls(values, origin)

    def get(self, *path: str) -> Any:
        value: Any = self.values
        for key in path:
            value = value.get(key) if isinstance(value, dict) else None
        return None if isinstance(value, str) and value == "auto" else value

    def flag(self, *path: str) -> bool | None:
        value = self.get(*path)
        if value is not None and str(value).strip().lower() not in _WORDS:
            raise UsageError(f"{self.origin}: {'.'.join(path)} must be true or false, not {value!r}.")
        return None if value is None else _WORDS[str(value).strip().lower()]

    def count(self, *path: str) -> int | None:
        value = self.get(*path)
        if value is None:
            return None
        try:
            # A stage can be an enum in a saved config, and sizes are often written as 1e9.
            number = float(value.args[0] if hasattr(value, "factory") else value)
            if number >= 0 and number == int(number):
                return int(number)
        except (TypeError, ValueError, OverflowError, IndexError):
            pass
        raise UsageError(f"{self.origin}: {'.'.join(path)} must be a whole number, not {value!r}.")

    @property
    def stage(self) -> int | None:
        return 1 if self.get(_ZERO) is True else self.count(_ZERO, "stage")

    @property
    def round_robin(self) -> bool:
        return bool(self.flag(_ZERO, "round_robin_gradients"))

    @property
    def parameter_alignment(self) -> bool:
        return bool(self.flag(_ZERO, "parameter_alignment"))

    @property
    def sub_group_size(self) -> int:
        size = self.count(_ZERO, "sub_group_size")
        return DEFAULT_SUB_GROUP_SIZE if size is None else size

    @property
    def offloads_optimizer(self) -> bool:
        return self.get(_ZERO, "offload_optimizer", "device") == "cpu" or bool(self.flag(_ZERO, "cpu_offload"))

    @property
    def accumulates_in_fp32(self) -> bool:
        return self.get("data_types", "grad_accum_dtype") in ("fp32", "float32", "torch.float32", "float")

    @property
    def precision(self) -> str | None:
        """The working type, or None where the config leaves it open."""
        bf16 = self.flag("bf16", "enabled") if "bf16" in self.values else self.flag("bfloat16", "enabled")
        fp16 = self.flag("fp16", "enabled")
        if bf16 or fp16:
            return "bfloat16" if bf16 else "float16"
        return "float32" if bf16 is False and fp16 is False else None

    def updated(self, changes: dict[str, Any]) -> "Config":
        """With nested changes applied. `"auto"` changes nothing, and None removes a key."""
        return Config(_update(self.values, changes), self.origin)


def _update(values: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    result = copy.copy(values)
    for key, value in changes.items():
        if isinstance(value, dict):
            before = result.get(key)
            result[key] = _update(before if isinstance(before, dict) else {}, value)
        elif value is None:
            result.pop(key, None)
        elif value != "auto":
            result[key] = value
    return result
