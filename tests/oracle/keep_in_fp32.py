"""Print configs/keep_in_fp32.json: what the installed transformers loads in float32, by model type.

It reads the models' source, since importing them all takes minutes.
"""

import ast
import json
import re
from importlib.util import find_spec
from pathlib import Path

KINDS = {"_keep_in_fp32_modules_strict": "always", "_keep_in_fp32_modules": "in_float16"}
ASSIGNMENT = re.compile(r"^ +(?:self\.)?(_keep_in_fp32_modules(?:_strict)?)(?::[^=\n]+)? = (\[.*?\]|\S+)", re.M | re.S)


def table():
    found = {}
    for path in sorted(Path(find_spec("transformers").origin).parent.glob("models/*/modeling_*.py")):
        if "_keep_in_fp32_modules" not in (text := path.read_text()):
            continue
        configs = "".join(config.read_text() for config in path.parent.glob("configuration_*.py"))
        for attribute, value in ASSIGNMENT.findall(re.sub(r"#.*", "", text)):
            for model_type in re.findall(r'^    model_type(?:: str)? = "(.+)"', configs, re.M):
                if globs := ast.literal_eval(value):
                    entry = found.setdefault(model_type, {})
                    entry[KINDS[attribute]] = sorted({*entry.get(KINDS[attribute], ()), *globs})
    return dict(sorted(found.items()))


if __name__ == "__main__":
    print("{\n" + ",\n".join(f'  "{name}": {json.dumps(entry)}' for name, entry in table().items()) + "\n}")
