"""ZeRO checkpoints of any size, cut the slow and obvious way with torch. No code is shared with shardflow.

Every element's bits are unique to its role, parameter and position, so a misplaced one always shows.
"""

from collections import OrderedDict
from dataclasses import dataclass

import torch
import torch.nn.functional as F

ROLES = ("fp32", "exp_avg", "exp_avg_sq")


@dataclass
class Settings:
    dp: int
    stage: int
    round_robin: bool = False
    aligned: bool = False
    sub_group_size: int = 10**9

    def config(self):
        zero = {"stage": self.stage, "round_robin_gradients": self.round_robin}
        zero |= {"parameter_alignment": self.aligned, "sub_group_size": self.sub_group_size}
        return {"bf16": {"enabled": True}, "zero_optimization": zero}


class Model:
    def __init__(self, groups, frozen=()):
        self.groups = [[f"g{g}.p{p}" for p in range(len(shapes))] for g, shapes in enumerate(groups)]
        self._next = 0x3F000000
        named = [
            pair for names, shapes in zip(self.groups, groups, strict=True) for pair in zip(names, shapes, strict=True)
        ]
        self.tensors = {role: {name: self._coded(shape) for name, shape in named} for role in ROLES}
        self.frozen = {f"frozen{index}": self._coded(shape) for index, shape in enumerate(frozen)}

    def _coded(self, shape):
        count = torch.Size(shape).numel()
        self._next += count * 37
        return torch.arange(self._next - count * 37, self._next, 37, dtype=torch.int32).view(torch.float32).view(shape)

    def buffers(self, settings):
        """Each flat buffer as its group and its parameters' names."""
        buffers = []
        for index, names in enumerate(self.groups):
            if settings.stage < 3:
                order = sorted(range(len(names)), key=lambda i: i % settings.dp if settings.round_robin else 0)
                buffers.append((index, [names[i] for i in order]))
                continue
            filled = None
            for name in names:
                if filled is None or filled >= settings.sub_group_size:
                    buffers.append((index, []))
                    filled = 0
                buffers[-1][1].append(name)
                filled += len(_cut(self.tensors["fp32"][name], settings.dp)[0])
        return buffers

    def paddings(self, names, settings):
        return [-self.tensors["fp32"][name].numel() % 8 * settings.aligned for name in names[:-1]] + [0]

    def parts(self, role, names, settings):
        """Each rank's padded part of a buffer, and the length of the buffer before its final padding."""
        tensors = [self.tensors[role][name] for name in names]
        if settings.stage == 3:
            return torch.cat([_cut(tensor, settings.dp) for tensor in tensors], dim=1), None
        pads = self.paddings(names, settings)
        flat = torch.cat([F.pad(tensor.flatten(), (0, pad)) for tensor, pad in zip(tensors, pads, strict=True)])
        return F.pad(flat, (0, -len(flat) % (2 * settings.dp))).view(settings.dp, -1), len(flat)

    def optimizer_states(self, settings):
        buffers = self.buffers(settings)
        parts = [{role: self.parts(role, names, settings) for role in ROLES} for _, names in buffers]
        groups = [
            {"lr": 0.1 / (index + 1), "params": [i for i, buffer in enumerate(buffers) if buffer[0] == index]}
            for index in range(len(self.groups))
        ]
        for rank in range(settings.dp):
            state = {
                index: {"step": torch.tensor(7.0)} | {role: part[role][0][rank].clone() for role in ROLES[1:]}
                for index, part in enumerate(parts)
            }
            masters = [part["fp32"][0][rank].clone() for part in parts]
            inner = {"state": state, "param_groups": groups}
            if settings.stage == 3:
                yield {
                    "zero_stage": 3,
                    "partition_count": settings.dp,
                    "fp32_flat_groups": masters,
                    "optimizer_state_dict": inner,
                }
                continue
            lean = [m[: max(part["fp32"][1] - rank * len(m), 0)] for m, part in zip(masters, parts, strict=True)]
            yield {
                "zero_stage": settings.stage,
                "partition_count": [settings.dp] * len(buffers),
                "single_partition_of_fp32_groups": lean,
                "group_paddings": [len(m) - len(kept) for m, kept in zip(masters, lean, strict=True)],
                "param_alignment_paddings": [self.paddings(names, settings) for _, names in buffers],
                "base_optimizer_state": inner,
            }

    def model_states(self, settings):
        masters = self.tensors["fp32"]
        whole = {name: tensor.bfloat16() for name, tensor in masters.items()} | self.frozen
        empty = {name: tensor.new_empty(0) for name, tensor in whole.items()}
        listed = settings.stage > 1
        for rank in range(settings.dp if settings.stage == 3 else 1):
            pieces = {
                n: _cut(t, settings.dp)[rank].clone() if settings.stage == 3 else t for n, t in self.frozen.items()
            }
            yield {
                "module": OrderedDict(empty if settings.stage == 3 else whole),
                "buffer_names": [],
                "param_shapes": [
                    OrderedDict((n, masters[n].shape) for n in names) for _, names in self.buffers(settings)
                ],
                "frozen_param_shapes": {name: tensor.shape for name, tensor in self.frozen.items()} if listed else None,
                "frozen_param_fragments": pieces if listed else None,
                "dp_world_size": settings.dp,
                "mp_world_size": 1,
                "global_steps": 7,
            }

    def save(self, root, settings):
        tag = root / "step7"
        tag.mkdir(parents=True)
        (root / "latest").write_text("step7")
        for rank, state in enumerate(self.optimizer_states(settings)):
            torch.save({"optimizer_state_dict": state}, tag / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
        for rank, state in enumerate(self.model_states(settings)):
            prefix = f"zero_pp_rank_{rank}_" if settings.stage == 3 else ""
            torch.save(state | {"ds_config": settings.config()}, tag / f"{prefix}mp_rank_00_model_states.pt")
        return root


def _cut(tensor, dp):
    return F.pad(tensor.flatten(), (0, -tensor.numel() % dp)).view(dp, -1)
