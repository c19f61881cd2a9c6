"""The demo's toy job. torch writes its checkpoint and loads the results, so no check rests on shardflow alone."""

import warnings
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from shardflow.errors import ShardflowError

_BATCH, _WIDTH, _HIDDEN = 48, 129, 385
_MOMENTS = ("exp_avg", "exp_avg_sq")


class ToyJob:
    """A small model, trained with AdamW for `steps` steps."""

    def __init__(self, steps: int) -> None:
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(_WIDTH, _HIDDEN), nn.GELU(), nn.LayerNorm(_HIDDEN), nn.Linear(_HIDDEN, _WIDTH))
        self._steps, self._optimizer = steps, torch.optim.AdamW(model.parameters(), lr=1e-3)
        for _ in range(steps):
            batch = torch.randn(_BATCH, _WIDTH)
            self._optimizer.zero_grad()
            torch.autograd.backward(nn.functional.mse_loss(model(batch), batch))
            self._optimizer.step()
        self._weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
        self._states = {name: self._optimizer.state[parameter] for name, parameter in model.named_parameters()}

    def save_like_zero2(self, root: Path, ranks: int) -> None:
        """Write the files that DeepSpeed saves under ZeRO stage 2."""

        def cut(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
            flat = torch.cat([tensor.flatten() for tensor in tensors])
            padded = nn.functional.pad(flat, (0, -len(flat) % (2 * ranks)))
            return [part.clone() for part in padded.chunk(ranks)]

        masters = cut(list(self._weights.values()))
        moments = {key: cut([state[key] for state in self._states.values()]) for key in _MOMENTS}
        tag = root / f"global_step{self._steps}"
        tag.mkdir(parents=True, exist_ok=True)
        model_state = {
            "module": OrderedDict((name, tensor.bfloat16()) for name, tensor in self._weights.items()),
            "param_shapes": [OrderedDict((name, tensor.shape) for name, tensor in self._weights.items())],
            "buffer_names": [],
            "frozen_param_shapes": OrderedDict(),
            "frozen_param_fragments": OrderedDict(),
            "global_steps": self._steps,
            "dp_world_size": ranks,
            "mp_world_size": 1,
            "ds_config": {"train_batch_size": _BATCH, "bf16": {"enabled": True}, "zero_optimization": {"stage": 2}},
        }
        torch.save(model_state, tag / "mp_rank_00_model_states.pt")
        for rank in range(ranks):
            state = {"step": torch.tensor(float(self._steps))} | {key: parts[rank] for key, parts in moments.items()}
            saved = {
                "zero_stage": 2,
                "partition_count": [ranks],
                "single_partition_of_fp32_groups": [masters[rank]],
                "base_optimizer_state": {
                    "state": {0: state},
                    "param_groups": [self._optimizer.param_groups[0] | {"params": [0]}],
                },
            }
            torch.save({"optimizer_state_dict": saved}, tag / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
        (root / "latest").write_text(tag.name)

    def check_dcp(self, folder: Path) -> int:
        """Load the weights and the moments with torch's own loader, and return how many were compared."""
        wanted = {f"model.{name}": tensor for name, tensor in self._weights.items()}
        wanted |= {f"optimizer.state.{name}.{key}": at[key] for name, at in self._states.items() for key in _MOMENTS}
        loaded = {key: torch.zeros_like(tensor) for key, tensor in wanted.items()}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")  # It says that this is a single process.
            dcp.load(loaded, checkpoint_id=folder)  # type: ignore[attr-defined]
        return _compare(loaded, wanted)

    def check_export(self, folder: Path) -> int:
        """Load the exported weights with torch, and return how many were compared."""
        return _compare(torch.load(folder / "pytorch_model.bin", weights_only=True), self._weights)


def _compare(loaded: Mapping[str, torch.Tensor], wanted: Mapping[str, torch.Tensor]) -> int:
    if wrong := [name for name in wanted if not loaded[name].view(torch.int32).equal(wanted[name].view(torch.int32))]:
        raise ShardflowError(f"The demo's result differs from the trained model in {', '.join(wrong)}.")
    return len(wanted)
