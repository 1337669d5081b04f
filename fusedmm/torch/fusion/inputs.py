"""Keeps the ordinary tensors that deferred values read as they were when they were read."""

from collections.abc import Hashable

import torch
from torch import Tensor

from fusedmm.torch import _compat
from fusedmm.torch._graph_cache import fingerprint

from .writes import is_exposed

_COPIED_SIZE = 2**14  # elements, whose copy takes a few microseconds


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class Inputs:
    """A small tensor is copied. A large one is watched, so that deferring stops before a write."""

    def __init__(self, is_trusted: bool) -> None:
        """Trusted code writes nothing through NumPy, where no watching would notice it."""
        self._is_trusted = is_trusted
        self._snapshots: dict[int, Tensor] = {}
        self._watched: dict[int, tuple[Tensor, int, Hashable]] = {}  # with version and fingerprint
        self._addresses: set[int] = set()

    def _may_change_unseen(self, tensor: Tensor) -> bool:
        return not self._is_trusted and is_exposed(tensor)

    def hold(self, tensor: Tensor) -> Tensor:
        """Return the tensor or a copy, with a history only if gradients are on."""
        if tensor.numel() <= _COPIED_SIZE or self._may_change_unseen(tensor):
            snapshot = tensor.clone()
            self._snapshots[id(snapshot)] = snapshot
            return snapshot
        self.watch(tensor)
        return tensor.detach() if tensor.requires_grad and not torch.is_grad_enabled() else tensor

    def watch(self, tensor: Tensor) -> None:
        """Note a tensor that is read where it lies."""
        if id(tensor) not in self._watched:
            is_hashed = tensor.is_floating_point() and self._may_change_unseen(tensor)
            mark = fingerprint(tensor) if is_hashed else None
            self._watched[id(tensor)] = tensor, _compat.version(tensor), mark
            self._addresses.add(_address(tensor))

    def is_snapshot(self, tensor: Tensor) -> bool:
        return id(_compat.base_of(tensor)) in self._snapshots

    def shares_memory(self, tensor: Tensor) -> bool:
        """Return whether a write to the tensor could change a watched one."""
        is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
        if not self._addresses or not is_plain or _compat.is_transformed(tensor):
            return False
        return _address(tensor) in self._addresses

    def check_unchanged(self) -> None:
        """Raise an error if a write came with no warning, since the earlier values are lost."""
        for tensor, version, mark in self._watched.values():
            if _compat.version(tensor) != version or (mark and fingerprint(tensor) != mark):
                raise RuntimeError(
                    f"a tensor of shape {tuple(tensor.shape)} was changed through NumPy, "
                    "TorchScript or another thread while a fused layer's messages depended on it; "
                    "change a copy, or call unfuse on this layer"
                )

    def forget(self) -> None:
        self._snapshots.clear()
        self._watched.clear()
        self._addresses.clear()
