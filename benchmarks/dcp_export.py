"""A DCP checkpoint's export beside torch's dcp_to_torch_save, each as a whole process."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors import safe_open
from torch.distributed.checkpoint import save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from benchmarks.rounds import Bench, remove, shardflow, warm

_RANKS, _LAYERS, _HIDDEN, _INNER, _VOCABULARY = 4, 31, 896, 4864, 32_000
_LAYER = {
    "input_layernorm": (_HIDDEN,),
    "post_attention_layernorm": (_HIDDEN,),
    **{f"self_attn.{name}_proj": (_HIDDEN if name in "qo" else 128, _HIDDEN) for name in "qkvo"},
    **{f"mlp.{name}_proj": (_INNER, _HIDDEN) for name in ("gate", "up")},
    "mlp.down_proj": (_HIDDEN, _INNER),
}


def save_rank(rank: int, root: Path, layers: int, rendezvous: str) -> None:
    """A decoder's weights and Adam's state, sharded by rows as under FSDP2."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=_RANKS)
    torch.manual_seed(rank)
    mesh = init_device_mesh("cpu", (_RANKS,))
    shapes = {f"layers.{index}.{name}.weight": shape for index in range(layers) for name, shape in _LAYER.items()}
    shapes["embed_tokens.weight"] = (_VOCABULARY, _HIDDEN)

    def sharded(shape: tuple[int, ...]) -> DTensor:
        return DTensor.from_local(torch.randn(shape[0] // _RANKS, *shape[1:]), mesh, [Shard(0)])

    model, *moments = ({name: sharded(shape) for name, shape in shapes.items()} for _ in range(3))
    state = {n: {"step": torch.tensor(1.0), "exp_avg": moments[0][n], "exp_avg_sq": moments[1][n]} for n in shapes}
    optimizer = {"state": state, "param_groups": [{"lr": 0.001, "params": list(shapes)}]}
    save({"model": model, "optimizer": optimizer}, checkpoint_id=root)
    dist.destroy_process_group()


def check_equal(ours: Path, theirs: Path) -> None:
    saved = torch.load(theirs, mmap=True)
    wanted = dict(saved["model"])
    for name, state in saved["optimizer"]["state"].items():
        wanted |= {f"{key}/{name}": tensor for key, tensor in state.items() if key != "step"}
    for path in ours.rglob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                if not torch.equal(file.get_tensor(name).view(torch.int32), wanted.pop(name).view(torch.int32)):
                    sys.exit(f"The two outputs differ in {name}.")
    if wanted:
        sys.exit(f"The export lacks {next(iter(wanted))}.")


def dcp(bench: Bench) -> None:
    root = bench.folder / "dcp"
    if not (root / ".metadata").exists():
        arguments = (root, _LAYERS, str(bench.scratch / "store"))
        torch.multiprocessing.start_processes(save_rank, arguments, _RANKS, start_method="spawn")
    whole, theirs, copy = (bench.scratch / name for name in ("whole", "torch.pt", "copy"))

    def after_round() -> None:
        check_equal(whole, theirs)
        remove(whole, theirs, copy)
        warm(root)

    warm(root)
    converter = [sys.executable, "-m", "torch.distributed.checkpoint.format_utils", "dcp_to_torch"]
    contenders = {
        "shardflow export --with-optimizer": shardflow("export", root, whole, "--with-optimizer"),
        "cp of the checkpoint": ["cp", "-R", root, copy],
        "dcp_to_torch_save": [*converter, root, theirs],
    }
    size = sum(path.stat().st_size for path in root.iterdir())
    mine, _, peer = bench.race(f"DCP to safetensors, {size / 1e9:.1f} GB", contenders, after_round)
    faster = peer.wall_s / mine.wall_s
    bench.target("DCP's export twice as fast as dcp_to_torch_save", faster >= 2, f"{faster:.1f} times")
