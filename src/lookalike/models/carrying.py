"""Giving a new network the weights of an earlier one."""

from torch import nn

from lookalike.errors import LookalikeError
from lookalike.models.network import Network


def carry_weights(old: Network, new: Network) -> None:
    """All of the backbone, wherever each is frozen. The neck and the head only if they are of the same shape."""
    before, after = old.trainable, new.trainable
    for index, branch in enumerate(after.branches):
        earlier = before.branches[index % len(before.branches)]
        *old_stages, old_finish = [*old.frozen.layers, *earlier.get_submodule("layers").children()]
        *stages, finish = [*new.frozen.layers, *branch.get_submodule("layers").children()]
        if len(stages) > len(old_stages):
            raise LookalikeError(f"The model to start from has only {len(old_stages) - 1} stages. Leave out --stage.")
        if not all(map(_carry, [*old_stages[: len(stages)], old_finish], [*stages, finish])):
            raise LookalikeError("The model to start from has another image size or stage. Leave those options out.")
        _carry(earlier.get_submodule("neck"), branch.get_submodule("neck"))
    if type(before.head) is type(after.head) and old.description.method != "untrained":
        _carry(before.head, after.head)
    if before.image_gate and after.image_gate:
        _carry(before.image_gate, after.image_gate)
    if before.class_projection and after.class_projection:
        _carry(before.class_projection, after.class_projection)


def _carry(old: nn.Module, new: nn.Module) -> bool:
    """Whether they fit."""
    old_shapes, shapes = ({key: one.shape for key, one in module.state_dict().items()} for module in (old, new))
    if old_shapes == shapes:
        new.load_state_dict(old.state_dict())
    return old_shapes == shapes
