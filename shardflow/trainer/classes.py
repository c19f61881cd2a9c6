"""The six trainer classes. Their fields have the names that `paddle.framework.TrainerDesc` gives them.

As in Paddle, a field that is set is written even if it has its default value, and the other fields are left out.
Settings that Paddle accepts by mistake are refused too, such as zero threads, stage 9 of 4, or a string for a list.
"""

import os
from typing import Annotated, Any, Literal, Self

from pydantic import Field, StrictBool, StrictStr, model_validator

from shardflow.trainer import configs, workers
from shardflow.trainer.fields import Float, Index, IndexOrNone, Message, Name, Positive, Tag

Flag = StrictBool | None


class Trainer(Message):
    """What every class can set. A bad setting raises pydantic's `ValidationError`."""

    trainer: str
    worker: str
    #: Skip the operators that update parameters, as Paddle does for `infer_from_dataset`.
    infer: StrictBool = False
    thread_num: Annotated[Positive, Tag(3)] = Field(default_factory=lambda: os.cpu_count() or 1)
    binding_cpu: Annotated[Flag, Tag(4)] = None
    filelist: Annotated[tuple[Name, ...], Tag(5)] = ()
    debug: Annotated[Flag, Tag(6)] = None
    fetch_config: Annotated[configs.FetchConfig | None, Tag(7)] = None
    use_cvm: Annotated[Flag, Tag(8)] = None
    dump_slot: Annotated[Flag, Tag(9)] = None
    scale_datanorm: Annotated[Float | None, Tag(10)] = None
    mpi_rank: Annotated[IndexOrNone | None, Tag(11)] = None
    dump_fields_path: Annotated[StrictStr | None, Tag(12)] = None
    dump_fields: Annotated[tuple[Name, ...], Tag(13)] = ()
    dump_converter: Annotated[StrictStr | None, Tag(14)] = None
    dump_param: Annotated[tuple[Name, ...], Tag(15)] = ()
    mpi_size: Annotated[IndexOrNone | None, Tag(16)] = None
    dump_file_num: Annotated[Positive | None, Tag(17)] = None
    check_nan_var_names: Annotated[tuple[Name, ...], Tag(18)] = ()
    copy_table_config: Annotated[configs.CopyTableConfig | None, Tag(19)] = None
    adjust_ins_weight_config: Annotated[configs.AdjustInsWeightConfig | None, Tag(20)] = None
    no_cvm: Annotated[Flag, Tag(21)] = None
    thread_barrier: Annotated[Flag, Tag(22)] = None
    loss_names: Annotated[tuple[Name, ...], Tag(23)] = ()
    enable_random_dump: Annotated[Flag, Tag(24)] = None
    random_with_lineid: Annotated[Flag, Tag(25)] = None
    dump_interval: Annotated[Positive | None, Tag(26)] = None
    worker_places: Annotated[tuple[Index, ...], Tag(27)] = ()
    xpu_send_list: Annotated[tuple[Name, ...], Tag(28)] = ()
    xpu_recv_list: Annotated[tuple[Name, ...], Tag(29)] = ()
    xpu_start_idx: Annotated[Index | None, Tag(30)] = None
    xpu_end_idx: Annotated[Index | None, Tag(31)] = None
    use_ps_gpu: Annotated[Flag, Tag(32)] = None
    user_define_dump_filename: Annotated[StrictStr | None, Tag(33)] = None
    scale_sparse_gradient_with_batch_size: Annotated[Flag, Tag(34)] = None
    trainers: Annotated[tuple[Positive, ...], Tag(35)] = ()
    trainer_id: Annotated[Index | None, Tag(36)] = None
    #: The text form of the parameter server's own message.
    fleet_desc: Annotated[StrictStr | None, Tag(37)] = None
    is_dump_in_simple_mode: Annotated[Flag, Tag(38)] = None
    dump_fields_mode: Annotated[Literal["w", "a"] | None, Tag(39)] = None
    dump_num_decimals: Annotated[Index | None, Tag(40)] = None
    use_gpu_graph: Annotated[Flag, Tag(41)] = None

    @model_validator(mode="after")
    def _ranges_hold_something(self) -> Self:
        rank, size, start, end = self.mpi_rank, self.mpi_size, self.xpu_start_idx, self.xpu_end_idx
        if size == 0:
            raise ValueError("mpi_size must be at least 1, or -1 for none")
        if rank is not None and size is not None and 0 < size <= rank:
            raise ValueError(f"mpi_rank is {rank}, but with mpi_size {size} the ranks are 0 to {size - 1}")
        if (start is None) != (end is None):
            raise ValueError("xpu_start_idx and xpu_end_idx go together. Give both")
        if start is not None and end is not None and end < start:
            raise ValueError(f"xpu_end_idx is {end}, which is before xpu_start_idx, {start}")
        return self


class ThreadedTrainer(Trainer):
    """The classes whose threads each run the whole program."""

    worker: Literal["Hogwild", "DownpourLite"]
    hogwild_param: Annotated[workers.HogwildWorkerParameter | None, Tag(101)] = None
    pull_dense_param: Annotated[workers.PullDenseWorkerParameter | None, Tag(102)] = None
    downpour_param: Annotated[workers.DownpourWorkerParameter | None, Tag(103)] = None

    @model_validator(mode="after")
    def _settings_are_the_workers_own(self) -> Self:
        if self.hogwild_param and self.worker != "Hogwild":
            raise ValueError(f"the worker {self.worker} does not read hogwild_param. Use downpour_param")
        return self


class MultiTrainer(ThreadedTrainer):
    trainer: Literal["MultiTrainer"] = "MultiTrainer"


class DistMultiTrainer(ThreadedTrainer):
    trainer: Literal["DistMultiTrainer"] = "DistMultiTrainer"


class HeterXpuTrainer(ThreadedTrainer):
    trainer: Literal["HeterXpuTrainer"] = "HeterXpuTrainer"


class PSGPUTrainer(ThreadedTrainer):
    trainer: Literal["PSGPUTrainer"] = "PSGPUTrainer"


def _require_section(data: Any, trainer: str, worker: str, key: str) -> Any:
    if isinstance(data, dict) and data.get("worker", worker) != worker:
        raise ValueError(f"{trainer} runs only the worker {worker}, not {data['worker']!r}")
    if isinstance(data, dict) and not any(str(given).endswith("_param") for given in data):
        raise ValueError(f"{trainer} needs {key}, with its stage and a program as section_config.program_desc")
    return data


class PipelineTrainer(Trainer):
    trainer: Literal["PipelineTrainer"] = "PipelineTrainer"
    worker: Literal["Section"]
    section_param: Annotated[workers.SectionWorkerParameter, Tag(104)]

    @model_validator(mode="before")
    @classmethod
    def _has_a_section(cls, data: Any) -> Any:
        return _require_section(data, cls.__name__, "Section", "section_param")


class HeterPipelineTrainer(Trainer):
    trainer: Literal["HeterPipelineTrainer"] = "HeterPipelineTrainer"
    worker: Literal["HeterSection"]
    heter_section_param: Annotated[workers.HeterSectionWorkerParameter, Tag(105)]

    @model_validator(mode="before")
    @classmethod
    def _has_a_section(cls, data: Any) -> Any:
        return _require_section(data, cls.__name__, "HeterSection", "heter_section_param")


CLASSES: dict[str, type[Trainer]] = {
    kind.__name__: kind
    for kind in (MultiTrainer, DistMultiTrainer, HeterXpuTrainer, PSGPUTrainer, HeterPipelineTrainer, PipelineTrainer)
}
