"""What torchtitan loads: a DCP folder with its names and its trainer's state. The `dcp` format reads such folders."""
