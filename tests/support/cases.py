"""The checkpoints that real frameworks saved, and ways to compare and to spoil them."""

import contextlib
import enum
import json
import shutil
import sys
import types
from pathlib import Path

import torch
from safetensors.torch import load_file

import shardflow

DATA = Path(__file__).parents[1] / "data" / "checkpoints"


def describe(case):
    return json.loads((DATA / case / "case.json").read_text())


ALL = sorted(path.name for path in DATA.iterdir() if path.is_dir() and not path.name.startswith("fsdp2"))
MODEL_PARALLEL = [case for case in ALL if case.startswith(("pipe", "moe")) or describe(case)["tp"] > 1]
SUPPORTED = [case for case in ALL if case not in MODEL_PARALLEL]


def root_of(case):
    return DATA / case / describe(case)["checkpoint"]


def copy_of(case, folder):
    """The root and the tag folder of a copy that may be changed."""
    root = Path(shutil.copytree(root_of(case), folder / "source"))
    return root, root / (root / "latest").read_text()


def expected(case, *kinds):
    """What the live engine held, by name, for some of the kinds fp32, weight, frozen, buffer, exp_avg, ..."""
    tensors = load_file(DATA / case / "expected.safetensors")
    return {key.split("/", 1)[1]: tensor for key, tensor in tensors.items() if key.split("/")[0] in kinds}


def load_folder(folder):
    tensors = {}
    for path in sorted(set(folder.glob("*.safetensors")) - {folder / "adapter_model.safetensors"}):
        tensors |= load_file(path)
    for path in sorted(folder.glob("pytorch_model*.bin")):
        tensors |= torch.load(path, weights_only=True)
    return tensors


def bits(tensor):
    return (
        tensor.dtype,
        tuple(tensor.shape),
        tensor.detach().reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes(),
    )


def assert_same_bits(found, wanted):
    assert wanted, "nothing to compare"
    assert sorted(found) == sorted(wanted)
    assert [name for name in wanted if bits(found[name]) != bits(wanted[name])] == []


def as_recorded(tensors, case):
    """Without what the live engine's record leaves out: a second name, and padding whose size nothing saved."""
    if case.startswith("moe") and "lm_head.weight" in tensors:
        assert bits(tensors.pop("lm_head.weight")) == bits(tensors["embedding.word_embeddings.weight"])
    return {name: t[:37] if "plain" in case and "word_embeddings" in name else t for name, t in tensors.items()}


def assert_exports(root, case, folder, **options):
    """The weights and moments in `root` are those of a model-parallel case."""
    shardflow.export(root, folder, with_optimizer=True, **options)
    assert_same_bits(as_recorded(load_folder(folder), case), expected(case, "fp32"))
    moments = {f"{kind}/{name}": t for kind in ("exp_avg", "exp_avg_sq") for name, t in expected(case, kind).items()}
    assert_same_bits(as_recorded(load_folder(folder / "optimizer"), case), moments)


def files_in(folder, manifest=False):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {
        str(p.relative_to(folder)): p.read_bytes() for p in paths if manifest or p.name != "shardflow-manifest.json"
    }


def _stand_ins():
    """DeepSpeed takes seconds to import; the resume tests use the real one."""
    members = {"disabled": 0, "optimizer_states": 1, "gradients": 2, "weights": 3}
    classes = [enum.IntEnum("ZeroStageEnum", members, module="deepspeed.runtime.zero.config")]
    for module, name in (
        ("deepspeed.runtime.fp16.loss_scaler", "LossScaler"),
        ("deepspeed.runtime.fp16.loss_scaler", "DynamicLossScaler"),
        ("deepspeed.utils.tensor_fragment", "fragment_address"),
    ):
        classes.append(type(name, (), {"__module__": module}))
    modules = {"deepspeed": types.ModuleType("deepspeed")}
    for kind in classes:
        setattr(modules.setdefault(kind.__module__, types.ModuleType(kind.__module__)), kind.__name__, kind)
    return modules


_MODULES = _stand_ins()


@contextlib.contextmanager
def _deepspeed_classes():
    sys.modules.update(_MODULES)
    try:
        yield
    finally:
        for name in _MODULES:
            del sys.modules[name]


def load(path):
    with _deepspeed_classes():
        return torch.load(path, weights_only=False)


@contextlib.contextmanager
def edited(path):
    content = load(path)
    yield content
    with _deepspeed_classes():
        torch.save(content, path)


def plain(value):
    """A loaded value in a form that == compares exactly."""
    if isinstance(value, torch.Tensor):
        return bits(value)
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value).__name__, [plain(item) for item in value]
    if hasattr(value, "__dict__") and not isinstance(value, enum.Enum | type):
        return type(value).__name__, plain(vars(value))
    return value


def model_file(tag, rank=None):
    return tag / f"{'' if rank is None else f'zero_pp_rank_{rank}_'}mp_rank_00_model_states.pt"


def optimizer_file(tag, rank):
    (path,) = tag.glob(f"*zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
    return path
