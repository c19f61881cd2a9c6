"""A trainer's nested settings. Their defaults are those of Paddle's setters, which write them all."""

from typing import Annotated, Any, Literal, Self

from pydantic import StrictBool, StrictStr, field_validator, model_validator

from shardflow.trainer.fields import Float, Index, Message, Name, Positive, Tag

_COPIED = ("sparse_tables", "dense_tables", "var_list")
# The key of Paddle's setter, and the field's spelling in Paddle 2.6.
_OTHER_MAP_KEYS = ("dependency_map", "table_denpendency_map")


class FetchConfig(Message):
    fetch_var_names: Annotated[tuple[Name, ...], Tag(1)] = ()
    fetch_var_str_format: Annotated[tuple[StrictStr, ...], Tag(2)] = ()
    print_period: Annotated[Positive | None, Tag(3)] = 100
    method: Annotated[Literal["PRINT"] | None, Tag(4, "enum")] = None

    @model_validator(mode="after")
    def _one_label_each(self) -> Self:
        names, labels = len(self.fetch_var_names), len(self.fetch_var_str_format)
        if names != labels:
            raise ValueError(f"fetch_var_names has {names} and fetch_var_str_format {labels}. Give each name one label")
        return self


class AdjustInsWeightConfig(Message):
    need_adjust: Annotated[StrictBool | None, Tag(1)] = False
    nid_slot: Annotated[StrictStr | None, Tag(2)] = ""
    nid_adjw_threshold: Annotated[Float | None, Tag(3)] = 0.0
    nid_adjw_ratio: Annotated[Float | None, Tag(4)] = 0.0
    ins_weight_slot: Annotated[StrictStr | None, Tag(5)] = ""


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


class TableDependencyMap(Message):
    key: Annotated[Index, Tag(1)]
    values: Annotated[tuple[Index, ...], Tag(2)]

    @field_validator("values", mode="before")
    @classmethod
    def _exactly_one(cls, values: Any) -> Any:
        if len(values := _as_list(values)) != 1:
            raise ValueError(f"a table's dependency is exactly 1 table, not {len(values)}")
        return values


class CopyTableConfig(Message):
    """As in Paddle, one table or variable may stand for a list of one."""

    need_copy: Annotated[StrictBool | None, Tag(1)] = False
    batch_num: Annotated[Positive | None, Tag(2)] = 100
    src_sparse_tables: Annotated[tuple[Index, ...], Tag(3)] = ()
    dest_sparse_tables: Annotated[tuple[Index, ...], Tag(4)] = ()
    src_dense_tables: Annotated[tuple[Index, ...], Tag(5)] = ()
    dest_dense_tables: Annotated[tuple[Index, ...], Tag(6)] = ()
    src_var_list: Annotated[tuple[Name, ...], Tag(7)] = ()
    dest_var_list: Annotated[tuple[Name, ...], Tag(8)] = ()
    dense_pull_after_copy: Annotated[StrictBool | None, Tag(9)] = True
    sparse_copy_by_feasign: Annotated[StrictBool | None, Tag(10)] = True
    enable_dependency: Annotated[StrictBool | None, Tag(11)] = False
    table_dependency_map: Annotated[tuple[TableDependencyMap, ...], Tag(12)] = ()

    _lists = field_validator(*(f"{end}_{kind}" for end in ("src", "dest") for kind in _COPIED), mode="before")(_as_list)

    @model_validator(mode="before")
    @classmethod
    def _map_as_paddle_takes_it(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        data = dict(data)
        for other in _OTHER_MAP_KEYS:
            if other in data:
                if "table_dependency_map" in data:
                    raise ValueError(f"{other} is another name for table_dependency_map. Give one of them")
                data["table_dependency_map"] = data.pop(other)
        if isinstance(pairs := data.get("table_dependency_map"), dict):
            data["table_dependency_map"] = [
                {"key": int(key) if str(key).isdecimal() else key, "values": values} for key, values in pairs.items()
            ]
        return data

    @model_validator(mode="after")
    def _in_pairs(self) -> Self:
        for kind in _COPIED:
            sources, targets = len(getattr(self, f"src_{kind}")), len(getattr(self, f"dest_{kind}"))
            if sources != targets:
                raise ValueError(
                    f"src_{kind} has {sources} and dest_{kind} {targets}. Give each source one destination"
                )
        return self
