"""The settings of the device workers."""

from typing import Annotated, Any, Literal, Self

from google.protobuf import empty_pb2, message
from pydantic import Field, StrictBool, StrictBytes, StrictInt, StrictStr, field_validator, model_validator

from shardflow.trainer.fields import Index, IndexOrNone, Message, Name, Positive, Tag

_SCHEDULES = ("F-then-B", "1F1B")


class TableParameter(Message):
    table_id: Annotated[StrictInt, Field(ge=0, lt=2**64), Tag(1, "uint64")]
    dense_value_name: Annotated[tuple[Name, ...], Tag(2)] = ()
    dense_grad_name: Annotated[tuple[Name, ...], Tag(3)] = ()
    push_dense_wait_times: Annotated[tuple[IndexOrNone, ...], Tag(5)] = ()
    sparse_key_name: Annotated[tuple[Name, ...], Tag(6)] = ()
    sparse_value_name: Annotated[tuple[Name, ...], Tag(7)] = ()
    sparse_grad_name: Annotated[tuple[Name, ...], Tag(8)] = ()
    push_sparse_wait_times: Annotated[tuple[IndexOrNone, ...], Tag(9)] = ()
    emb_dim: Annotated[IndexOrNone | None, Tag(10)] = None
    fea_dim: Annotated[Index | None, Tag(11)] = None
    label_var_name: Annotated[StrictStr | None, Tag(12)] = None
    is_local: Annotated[StrictBool | None, Tag(13)] = None
    is_async: Annotated[StrictBool | None, Tag(14)] = None
    async_wait_op_name: Annotated[StrictStr | None, Tag(15)] = None


class CondTableMap(Message):
    key: Annotated[Index, Tag(1)]
    value: Annotated[Index, Tag(2)]


class ProgramConfig(Message):
    program_id: Annotated[Name, Tag(1)]
    push_sparse_table_id: Annotated[tuple[Index, ...], Tag(2)] = ()
    push_dense_table_id: Annotated[tuple[Index, ...], Tag(3)] = ()
    pull_sparse_table_id: Annotated[tuple[Index, ...], Tag(4)] = ()
    pull_dense_table_id: Annotated[tuple[Index, ...], Tag(5)] = ()
    partial_pushdense_condtable_map: Annotated[tuple[CondTableMap, ...], Tag(10)] = ()


class HogwildWorkerParameter(Message):
    skip_ops: Annotated[tuple[Name, ...], Tag(1)] = ()
    stat_var_names: Annotated[tuple[Name, ...], Tag(2)] = ()


class DownpourWorkerParameter(Message):
    sparse_table: Annotated[tuple[TableParameter, ...], Tag(1)] = ()
    dense_table: Annotated[tuple[TableParameter, ...], Tag(2)] = ()
    skip_ops: Annotated[tuple[Name, ...], Tag(3)] = ()
    program_config: Annotated[tuple[ProgramConfig, ...], Tag(4)] = ()
    push_sparse: Annotated[StrictBool | None, Tag(5)] = None
    push_dense: Annotated[StrictBool | None, Tag(6)] = None
    stat_var_names: Annotated[tuple[Name, ...], Tag(7)] = ()


class PullDenseWorkerParameter(Message):
    threshold: Annotated[Positive | None, Tag(1)] = None
    device_num: Annotated[Positive | None, Tag(2)] = None
    sleep_time_ms: Annotated[Index | None, Tag(3)] = None
    dense_table: Annotated[tuple[TableParameter, ...], Tag(4)] = ()


class SectionConfig(Message):
    #: A serialized ProgramDesc, which is embedded as it is. A settings file gives the address of a file with one.
    program_desc: Annotated[StrictBytes, Field(repr=False), Tag(1)]
    place: Annotated[Literal["CPUPlace", "CUDAPlace", "CUDAPinnedPlace"] | None, Tag(2, "enum")] = None
    concurrency: Annotated[Positive | None, Tag(3)] = None
    section_in_var_names: Annotated[tuple[Name, ...], Tag(4)] = ()
    section_out_var_names: Annotated[tuple[Name, ...], Tag(5)] = ()
    place_id: Annotated[IndexOrNone | None, Tag(6)] = None

    @field_validator("program_desc")
    @classmethod
    def _is_protobuf(cls, program: bytes) -> bytes:
        try:
            if empty_pb2.Empty().ParseFromString(program):
                return program
        except message.DecodeError:
            pass
        raise ValueError("this is not a serialized program. Save the bytes of program.desc.serialize_to_string()")


class HeterSectionWorkerParameter(Message):
    section_config: Annotated[SectionConfig, Tag(1)]
    queue_size: Annotated[Positive | None, Tag(2)] = None
    sync_steps: Annotated[IndexOrNone | None, Tag(3, "int64")] = None
    start_cpu_core_id: Annotated[Index | None, Tag(4)] = None
    param_need_sync: Annotated[tuple[Name, ...], Tag(5)] = ()
    num_microbatches: Annotated[Positive, Tag(6)]
    num_pipeline_stages: Annotated[Positive, Tag(7)]
    pipeline_stage: Annotated[Index, Tag(8)]

    @model_validator(mode="after")
    def _stage_exists(self) -> Self:
        if self.pipeline_stage >= self.num_pipeline_stages:
            raise ValueError(
                f"pipeline_stage is {self.pipeline_stage}, but with num_pipeline_stages {self.num_pipeline_stages} "
                f"the stages are 0 to {self.num_pipeline_stages - 1}"
            )
        return self


class SectionWorkerParameter(HeterSectionWorkerParameter):
    start_cpu_core_id: Annotated[Index | None, Tag(4)] = 0
    #: `F-then-B` or `1F1B`, which are stored as 0 and 1.
    schedule_mode: Annotated[StrictInt, Tag(9)] = 0

    @field_validator("schedule_mode", mode="before")
    @classmethod
    def _by_name(cls, mode: Any) -> int:
        for number, name in enumerate(_SCHEDULES):
            if str(mode).strip().lower() in (str(number), name.lower()):
                return number
        raise ValueError(f"the schedule must be {' or '.join(_SCHEDULES)}, not {mode!r}")

    @field_validator("section_config")
    @classmethod
    def _on_a_gpu(cls, config: SectionConfig) -> SectionConfig:
        if config.place_id is None:
            raise ValueError("place_id is missing. Give the number of the GPU that runs this stage")
        return config.model_copy(update={"place": config.place or "CUDAPlace"})
