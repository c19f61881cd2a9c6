"""The two questions about a model that only its values can answer."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from shardflow.checkpoint.model import Checkpoint, Role, Tensor
from shardflow.errors import CheckpointError
from shardflow.families.matching import folded

_ELEMENTS_AT_ONCE = 1 << 21


class Values(NamedTuple):
    #: Returns the bytes of a tensor's elements `start:stop`.
    read: Callable[[Tensor, int, int], bytes]
    #: Whether the user has agreed to lose an expert bias that the model has no place for.
    drop_expert_bias: bool = False

    def is_copy(self, checkpoint: Checkpoint, head: Tensor, embedding: Tensor) -> bool:
        """Compare them in full, because a head that was trained for a few new tokens differs only in their rows."""
        if (head.dtype, head.shape) != (embedding.dtype, embedding.shape):
            return False
        if any(state.name == head.name for state in checkpoint.with_role(Role.STATE)):
            return False
        ranges = ((at, min(at + _ELEMENTS_AT_ONCE, head.numel)) for at in range(0, head.numel, _ELEMENTS_AT_ONCE))
        return all(self.read(head, *one) == self.read(embedding, *one) for one in ranges)

    def check_zeros(
        self, tensors: Mapping[str, Tensor], model_type: str, notes: list[str], warnings: list[str]
    ) -> list[str]:
        """Return those of the buffers that are not all zeros. Leaving such a one out needs the user's word."""
        trained = [name for name, tensor in tensors.items() if any(self.read(tensor, 0, tensor.numel))]
        if trained and not self.drop_expert_bias:
            raise CheckpointError(
                f"The run trained {folded(trained)}, for which transformers' {model_type} has no place. Without it "
                "the router picks other experts, so no exact conversion exists.\n"
                "Pass --drop-expert-bias to convert it all the same, and evaluate the result."
            )
        if trained:
            warnings.append(f"{folded(trained)} is left out, so the router picks other experts than in training.")
        if zeros := [name for name in tensors if name not in trained]:
            notes.append(f"Left out, since they are all zeros: {folded(zeros)}.")
        return trained
