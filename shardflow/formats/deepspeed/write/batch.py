"""What a change in the number of ranks does to the global batch size."""

import math
from dataclasses import dataclass, field

from shardflow.formats.deepspeed.checkpoint import DeepSpeedCheckpoint
from shardflow.formats.deepspeed.config import Config

GLOBAL, MICRO, STEPS = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
SHIFT = "A job that finds its place in the data from its step count will repeat or skip samples"


@dataclass
class BatchAdvice:
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    #: The batch keys for the config stored in the result; None removes a key.
    settings: dict[str, int | None] = field(default_factory=dict)


def global_batch(config: Config | None, ranks: int) -> int | None:
    if config is None:
        return None
    micro = config.count(MICRO)
    return config.count(GLOBAL) or (micro and micro * (config.count(STEPS) or 1) * ranks) or None


def recorded_batch(source: DeepSpeedCheckpoint) -> int | None:
    """Return the global batch size from the saved config, or else from the samples that were seen per step."""
    size = global_batch(source.native.config, source.topology.dp)
    step, samples = source.training.step, source.native.count("global_samples")
    return samples // step if size is None and step and samples and samples % step == 0 else size


def planned_batch(job: Config, ranks: int) -> int | None:
    """Return the job's global batch size, or None where the Trainer fills in a part of it at start-up."""
    open_ended = not job.count(GLOBAL) and job.values.get(STEPS) == "auto"
    return None if open_ended else global_batch(job, ranks)


def advise(
    size: int | None, source: Config | None, old_ranks: int, ranks: int, job: Config | None, gpus_each: int
) -> BatchAdvice:
    """Say how to keep the global batch of `size` on `ranks` data-parallel ranks, each of which takes `gpus_each` GPUs.

    `job` is the resuming job's config, if given.
    """
    advice = BatchAdvice()
    if size is None:
        if ranks != old_ranks:
            advice.warnings.append(
                "The checkpoint does not record its global batch size. "
                f"To keep it, {MICRO} × {STEPS} × ranks must stay the same."
            )
        return advice
    planned = planned_batch(job, ranks) if job else None
    if planned and planned != size:
        advice.warnings.append(f"--ds-config changes the global batch from {size:,} to {planned:,}. {SHIFT}.")
    if ranks == old_ranks:
        return advice
    if size % ranks:
        advice.warnings.append(_cannot_keep(size, ranks, gpus_each))
        advice.settings = {GLOBAL: size, MICRO: None, STEPS: None}
        return advice
    old_steps = (source.count(STEPS) if source else None) or 1
    old_micro = (source.count(MICRO) if source else None) or max(size // (old_ranks * old_steps), 1)
    # A larger micro-batch than before might not fit in memory.
    micro = divisors(size // ranks, old_micro)[0]
    steps = size // (ranks * micro)
    advice.notes.append(
        f"To keep the global batch of {size:,} on {ranks:,} ranks, set {MICRO} to {micro} and {STEPS} to {steps}"
        f" (or any pair whose product is {size // ranks:,})."
    )
    advice.settings = {GLOBAL: size, MICRO: micro, STEPS: steps}
    return advice


def divisors(number: int, most: int) -> list[int]:
    """Return the divisors of `number` up to `most`, largest first."""
    low = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    every = {*low, *(number // divisor for divisor in low)}
    return sorted((divisor for divisor in every if divisor <= most), reverse=True)


def _cannot_keep(size: int, ranks: int, gpus_each: int) -> str:
    shares = [share for share in (size // ranks, size // ranks + 1) if share]
    sizes = " and ".join(f"{share * ranks:,} ({share:,} per rank)" for share in shares)
    counts = [*divisors(size, ranks)[:1], *[count for count in divisors(size, size) if count > ranks][-1:]]
    return (
        f"No setting keeps the global batch of {size:,} on {ranks * gpus_each:,} GPUs. Nearest batch sizes: {sizes}. "
        f"Nearest GPU counts that keep it: {' and '.join(f'{count * gpus_each:,}' for count in counts)}. "
        f"With another batch size the data position shifts. {SHIFT}."
    )
