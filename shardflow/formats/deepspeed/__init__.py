"""DeepSpeed's native checkpoints, 0.9.5 to 0.20.3. docs/formats.md describes the layouts."""
