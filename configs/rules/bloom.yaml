# BigScience's fork of Megatron-DeepSpeed. It splits every tensor as Megatron does.
# Its norms drifted apart in some runs: --tp-replicas mean then gives what BigScience's own converter gives.
format_version: 1
preset: megatron
