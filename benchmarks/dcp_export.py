"""A DCP checkpoint's export beside torch's dcp_to_torch_save, each as a whole process."""

import os
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from benchmarks.measure import SHARDFLOW, Measurement, arguments, measure

_RANKS, _HIDDEN, _INNER, _VOCABULARY = 4, 896, 4864, 32_000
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
    dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=root)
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


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--layers", type=int, default=24, help="each adds 179 MB to the checkpoint")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    root = options.folder.resolve() / f"dcp-{options.layers}"
    rounds: dict[str, list[Measurement]] = {}
    with tempfile.TemporaryDirectory(dir=options.folder.resolve()) as scratch:
        if not (root / ".metadata").exists():
            arguments_of_rank = (root, options.layers, f"{scratch}/store")
            torch.multiprocessing.start_processes(save_rank, arguments_of_rank, _RANKS, start_method="fork")
        whole, weights, theirs = (Path(scratch, name) for name in ("whole", "weights", "torch.pt"))
        converter = [sys.executable, "-m", "torch.distributed.checkpoint.format_utils", "dcp_to_torch"]
        commands: dict[str, list[str | Path]] = {
            "export --with-optimizer": [*SHARDFLOW, "export", root, whole, "--with-optimizer", "--no-prefect"],
            "export": [*SHARDFLOW, "export", root, weights, "--no-prefect"],
            "dcp_to_torch_save": [*converter, root, theirs],
        }
        for index in range(options.rounds + 1):
            for name, command in commands.items():
                result = measure(command)
                if index:  # The first round only fills the page cache.
                    rounds.setdefault(name, []).append(result)
            check_equal(whole, theirs)
            shutil.rmtree(whole)
            shutil.rmtree(weights)
            theirs.unlink()

    size = sum(path.stat().st_size for path in root.iterdir())
    print(f"{size / 1e9:.1f} GB. Median of {options.rounds} rounds, sync included. The outputs were equal in each.")
    baseline = statistics.median(result.wall_s for result in rounds["export --with-optimizer"])
    for name, results in rounds.items():
        median = Measurement(*map(statistics.median, zip(*results, strict=True)))
        print(f"{name:24}{median}  {median.wall_s / baseline:4.2f} × the first row's time")


if __name__ == "__main__":
    main()
