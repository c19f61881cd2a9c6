"""Speed and memory, each measured beside a peer in one run. docs/benchmarks.md has the method."""
