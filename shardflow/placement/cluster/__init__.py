"""The cluster graph: hosts, their GPUs, and the bandwidth between each pair of GPUs."""
