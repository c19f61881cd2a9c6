"""The keys of family, block and naming files, as pydantic models. docs/families.md explains each."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator

from shardflow.families.expressions import compiled

#: The context in which the shipped files are validated. Their formulas are checked by the tests, and compiled only
#: when they are used, since compiling all would take as long as converting a small model.
BUILT_IN = "built in"


def _checked(expression: str, info: ValidationInfo) -> str:
    if info.context != BUILT_IN:
        compiled(expression)
    return expression


def _as_text(value: Any) -> Any:
    return str(value).lower() if isinstance(value, int | float) else value


Expression = Annotated[str, BeforeValidator(_as_text), AfterValidator(_checked)]
Names = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
#: `weights` are the tensors of the model's state dict. `optimizer` is their states, groups and step counts.
Role = Literal["weights", "optimizer"]
STRICT = ConfigDict(extra="forbid", defer_build=True)


class _Strict(BaseModel):
    model_config = STRICT


class ConfigField(_Strict):
    type: Literal["int", "count", "int or null", "float", "bool", "str", "numbers"]
    from_tensors: Expression | None = Field(None, alias="from")
    also: list[str] = []
    may_differ: bool = False
    #: What transformers takes where a whole config.json leaves the field out.
    default: Expression | None = None
    #: The value where nothing gives one, for a field that cannot be wrong then.
    fallback: Expression | None = None


class Requirement(_Strict):
    that: Expression
    otherwise: str = Field(alias="else")
    warn: bool = False


class PartEntry(_Strict):
    shape: list[Expression] = Field(min_length=1)
    per: Literal["model", "layer", "expert"] = "model"
    bias: Expression | None = None
    when: Expression = "true"
    #: A buffer is in the model's state dict, and is none of its parameters.
    buffer: bool = False


Blocks = dict[str, dict[str, PartEntry]]


class FamilyFile(_Strict):
    format_version: Literal[1] = 1
    name: str
    blocks: list[str]
    own_blocks: Blocks = {}
    only_in_layers: dict[str, Expression] = {}
    namings: Names
    hub: str = "hub"
    in_memory: str = "transformers"
    yields_to: Names = []
    keeps_stored_head: bool = False
    config: dict[str, Any]
    fields: dict[str, ConfigField]
    implied: dict[str, Expression] = {}
    optional: list[str] = []
    require: list[Requirement] = []


class StepEntry(_Strict):
    """Exactly one of the first five keys names the step."""

    unstack: Literal["layer", "expert"] | None = None
    split: int | None = Field(default=None, ge=0)
    unpair_rotary: Expression | None = None
    pad: Expression | None = None
    transpose: Literal[True] | None = None
    groups: Expression = "1"
    only: Names = []

    @model_validator(mode="after")
    def _is_one_step(self) -> Self:
        kinds = (self.unstack, self.split, self.unpair_rotary, self.pad, self.transpose)
        if sum(value is not None for value in kinds) != 1:
            raise ValueError("a step is exactly one of unstack, transpose, split, unpair_rotary and pad")
        if ("groups" in self.model_fields_set and self.split is None) or (self.only and not self.unpair_rotary):
            raise ValueError("`groups` belongs to split, and `only` to unpair_rotary")
        return self


class RuleEntry(_Strict):
    stored: Names = Field(min_length=1)
    parts: Names = Field(min_length=1)
    steps: list[StepEntry] = []
    when: Expression = "true"
    written: Expression = "true"
    kind: Literal["weight", "bias"] = "weight"
    role: Role | None = None
    number: Expression | None = None


class ZerosEntry(_Strict):
    """A buffer of each layer that transformers' model lacks. It changes nothing while it is all zeros."""

    stored: Names = Field(min_length=1)
    size: Expression
    written: Expression = "true"


class StackedEntry(_Strict):
    """What `{layer}` stands for in the name of a tensor that holds every layer, and when such tensors are written."""

    layer: Names = Field(min_length=1)
    written: Expression


class RunSettings(_Strict):
    """How a framework's settings and config.json give each other, and which models are ruled out."""

    fields: dict[str, Expression] = {}
    hints: dict[str, str] = {}
    require: list[Requirement] = []
    args: dict[str, Expression] = {}
    require_to_write: list[Requirement] = []


class BlockEntry(RunSettings):
    tensors: list[RuleEntry] = []
    dropped: Names = []
    #: Every layer that has one of these names is dropped whole.
    dropped_layers: Names = []
    #: Why trained tensors are dropped. With a reason, the user gets a warning and not a note.
    reason: str = ""
    zeros: list[ZerosEntry] = []


class FamilyEntry(_Strict):
    layer: Names | None = None
    order: list[str] | None = None
    blocks: dict[str, BlockEntry] = {}


class NamingFile(RunSettings):
    format_version: Literal[1] = 1
    framework: str
    layer: Names = []
    stacked: StackedEntry | None = None
    pipeline: bool = False
    carries_config: bool = False
    first_layer: int = Field(0, ge=0)
    tied: Expression | None = None
    lists_tied_head: bool = False
    #: Which of a rule's stored names is written, counted from 0.
    spelling: Expression = "0"
    #: Stored names in the order of the model's parameters.
    order: list[str] = []
    blocks: dict[str, BlockEntry]
    families: dict[str, FamilyEntry] = {}
