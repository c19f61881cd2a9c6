"""Paddle's trainer descriptors, as typed models that are written and read without Paddle."""

from shardflow.trainer.classes import (
    DistMultiTrainer,
    HeterPipelineTrainer,
    HeterXpuTrainer,
    MultiTrainer,
    PipelineTrainer,
    PSGPUTrainer,
    Trainer,
)

__all__ = [
    "DistMultiTrainer",
    "HeterPipelineTrainer",
    "HeterXpuTrainer",
    "MultiTrainer",
    "PSGPUTrainer",
    "PipelineTrainer",
    "Trainer",
]
