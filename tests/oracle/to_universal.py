#!/usr/bin/env python
"""Run DeepSpeed's own ds_to_universal on several checkpoints, importing it once.

to_universal.py TAG_FOLDER OUTPUT_FOLDER [TAG_FOLDER OUTPUT_FOLDER ...]
"""

import os
import sys

os.environ["DS_ACCELERATOR"] = "cpu"

from deepspeed.checkpoint import ds_to_universal

if __name__ == "__main__":
    folders = sys.argv[1:]
    for source, output in zip(folders[::2], folders[1::2]):
        sys.argv[1:] = ["--input_folder", source, "--output_folder", output, "--inject_missing_state"]
        sys.argv += ["--num_extract_workers", "1", "--num_merge_workers", "1"]
        ds_to_universal.main(ds_to_universal.parse_arguments())
