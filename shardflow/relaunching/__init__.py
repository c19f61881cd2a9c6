"""From a checkpoint and a cluster to a job that is ready to resume on the free GPUs."""
