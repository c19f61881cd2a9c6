"""Runs and judges the cases in tests/data/reported. Results are read with torch alone, not with shardflow.

case.json has `commands`, run in order in a copy of the case, and `right`, a list of outcomes of which one must hold:

    exit       0 (the default), or "any" where a warning and a refusal are both right
    says       patterns that the output must all hold
    files      globs that must each match a file
    json       {file: {key: value}}, where null means that the key is absent
    dcp        {folder: keys that its metadata must list}
    tensors    a glob of safetensors files that must hold just the tensors of `expected`
    zero       a folder of DeepSpeed tags, at `ranks` ranks, that must hold those of `expected`; with `tags`, under
               TAG/NAME; with `group_step`, that step in each group
    torch      a glob of torch files, one of which has `keys`, and under `state_dict` the tensors of `expected`
    expected   the file with the right tensors, expected.safetensors by default
    tolerance  {start of a name: share of the tensor's largest value}. Other tensors must be equal.
"""

import contextlib
import io
import json
import logging
import math
import pickle
import re
import shlex
import shutil
import types
from pathlib import Path

import torch
from typer.testing import CliRunner

from shardflow.cli.main import make_app
from shardflow.errors import ShardflowError
from tests.support.paths import TESTS

REPORTED = TESTS / "data" / "reported"
BLOCK = 256  # Elements that share a scale in bitsandbytes' 8-bit optimizers.
DTYPES = {
    "F32": "float32",
    "BF16": "bfloat16",
    "F16": "float16",
    "F8_E4M3": "float8_e4m3fn",
    "U8": "uint8",
    "I64": "int64",
}


def load_file(path):
    data = Path(path).read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header, tensors = json.loads(data[8:start]), {}
    for name in sorted(header.keys() - {"__metadata__"}):
        low, high = header[name]["data_offsets"]
        raw = torch.tensor(list(data[start + low : start + high]), dtype=torch.uint8)
        tensors[name] = raw.view(getattr(torch, DTYPES[header[name]["dtype"]])).view(header[name]["shape"])
    return tensors


class Opaque:
    def __init__(self, *arguments):
        pass


class Unpickler(pickle.Unpickler):
    def find_class(self, module, name):
        return Opaque if module.startswith(("deepspeed", "lightning")) else super().find_class(module, name)


def load(path):
    module = types.SimpleNamespace(__name__="pickle", Unpickler=Unpickler, load=pickle.load)
    return torch.load(path, pickle_module=module, weights_only=False)


def vectors(state):
    """One buffer's state that has a value for each element, with 8-bit codes turned into their values."""
    state = {**state, **state.get("__bnb_optimizer_quant_state__", {})}
    for n in "12":
        if f"qmap{n}" in state:
            codes, scales = state[f"state{n}"], state.pop(f"absmax{n}").repeat_interleave(BLOCK)
            state[f"state{n}"] = state.pop(f"qmap{n}")[codes.long()] * scales[: len(codes)]
    return {f"{key}/": value for key, value in state.items() if torch.is_tensor(value) and value.ndim == 1}


def read_tag(folder):
    """Masters as NAME and state as STATE/NAME. Experts' stacks are joined over the expert-parallel ranks."""
    paths = sorted(folder.glob("*zero_pp_rank_*_optim_states.pt"), key=lambda p: int(re.findall(r"\d+", p.name)[-2]))
    ranks = [load(path)["optimizer_state_dict"] for path in paths]
    groups = load(min(folder.glob("*mp_rank_00_model_states.pt"), key=lambda p: "layer_" in p.name))["param_shapes"]
    stage3, found = "fp32_flat_groups" in ranks[0], {}
    masters = "fp32_flat_groups" if stage3 else "single_partition_of_fp32_groups"
    states = "optimizer_state_dict" if stage3 else "base_optimizer_state"
    for index, shapes in enumerate(groups):
        held = [{"": rank[masters][index].detach(), **vectors(rank[states]["state"].get(index, {}))} for rank in ranks]
        experts = 1 if stage3 else len(ranks) // ranks[0]["partition_count"][index]
        for prefix in held[0]:
            start = 0
            for name, shape in shapes.items():
                count = math.prod(shape)
                width = -(-count // len(ranks)) if stage3 else count
                if stage3:
                    flats = [torch.cat([part[prefix][start : start + width] for part in held])]
                else:
                    flats = [torch.cat([part[prefix] for part in held[e::experts]])[start:] for e in range(experts)]
                stack = [flat[:count].view(shape) for flat in flats]
                found[prefix + name] = torch.cat(stack) if experts > 1 else stack[0]
                start += width
    return found, len(ranks), {group.get("step") for group in ranks[0][states]["param_groups"]}


def differences(got, expected, tolerance):
    wrong = [f"{name} is not expected" for name in got if name not in expected]
    for name, want in expected.items():
        have = got.get(name)
        share = next((value for start, value in tolerance.items() if name.startswith(start)), 0)
        if have is None:
            wrong.append(f"{name} is missing")
        elif (have.dtype, have.shape) != (want.dtype, want.shape):
            wrong.append(f"{name} is {have.dtype} {list(have.shape)}, not {want.dtype} {list(want.shape)}")
        elif not torch.equal(*(t.contiguous().view(-1).view(torch.uint8) for t in (have, want))):
            gap = float((have.double() - want.double()).abs().max())
            if not (share and gap <= share * float(want.abs().max())):
                wrong.append(f"{name} is off by up to {gap:.3g}")
    return wrong


def judge(outcome, folder, code, output):
    wrong = [f"the exit code is {code}"] if code and outcome.get("exit", 0) == 0 else []
    wrong += ["it crashed"] if "Traceback" in output else []
    wrong += [f"the output does not say /{p}/" for p in outcome.get("says", []) if not re.search(p, output, re.I)]
    wrong += [f"no file matches {glob}" for glob in outcome.get("files", []) if not any(folder.glob(glob))]
    for name, values in outcome.get("json", {}).items():
        saved = json.loads((folder / name).read_text()) if (folder / name).exists() else {}
        wrong += [f"{name} has {k} = {saved.get(k)}, not {v}" for k, v in values.items() if saved.get(k) != v]
    for name, keys in outcome.get("dcp", {}).items():
        metadata = folder / name / ".metadata"
        listed = pickle.loads(metadata.read_bytes()).state_dict_metadata if metadata.exists() else {}
        wrong += [f"{name} lacks {key}" for key in keys if key not in listed]
    if not {"tensors", "zero", "torch"} & outcome.keys():
        return wrong
    got, expected = {}, load_file(folder / outcome.get("expected", "expected.safetensors"))
    if "tensors" in outcome:
        got = {name: t for path in folder.glob(outcome["tensors"]) for name, t in load_file(path).items()}
    elif "torch" in outcome:
        saves = [save for path in folder.glob(outcome["torch"]) if set(outcome["keys"]) <= set(save := load(path))]
        wrong += [] if saves else [f"no file has the keys {outcome['keys']}"]
        got = saves[0]["state_dict"] if saves else {}
    else:
        tags = outcome.get("tags")
        for tag in sorted({path.parent for path in (folder / outcome["zero"]).glob("*/*_optim_states.pt")}):
            tensors, ranks, steps = read_tag(tag)
            if "group_step" in outcome and steps != {outcome["group_step"]}:
                wrong.append(f"the groups' steps are {steps}, not {outcome['group_step']}")
            wrong += [] if ranks == outcome["ranks"] else [f"{tag.name} has {ranks} ranks, not {outcome['ranks']}"]
            got |= {f"{tag.name}/" * bool(tags) + name: t for name, t in tensors.items()}
        got = {name: t for name, t in got.items() if name in expected}
    return wrong + differences(got, expected, outcome.get("tolerance", {}))


def run(command):
    """Run a command line in this process. Return its exit code, and all that it printed."""
    arguments, warnings = shlex.split(command)[1:], io.StringIO()
    logger, handler = logging.getLogger("shardflow"), logging.StreamHandler(warnings)
    logger.addHandler(handler)
    try:
        done = CliRunner().invoke(make_app(arguments), arguments, catch_exceptions=False)
        return done.exit_code, done.output + warnings.getvalue()
    except ShardflowError as error:
        return 1, f"{warnings.getvalue()}error: {error}"
    finally:
        logger.removeHandler(handler)


def things_wrong(name, scratch):
    """Run a case in a copy of its folder. Return nothing if one of its right outcomes holds."""
    folder, output = Path(shutil.copytree(REPORTED / name, scratch / "case")), ""
    case = json.loads((folder / "case.json").read_text())
    for command in case["commands"]:
        with contextlib.chdir(folder):
            code, said = run(command)
        output += said.replace(f"{folder}/", "")
        if code:
            break
    verdicts = [judge(outcome, folder, code, output) for outcome in case["right"]]
    return [*verdicts[0], output] if all(verdicts) else []
