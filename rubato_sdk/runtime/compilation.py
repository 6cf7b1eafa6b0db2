"""Runs the blocks with the most element-wise work through `torch.compile`, which fuses it."""

from __future__ import annotations

from torch import nn


class CompilableBlock(nn.Module):
    """A module whose inference has no graph break, and has element-wise operators to fuse."""


def compile_blocks(model: nn.Module) -> None:
    """Make each `CompilableBlock` of `model` compile on its first call, with dynamic shapes."""
    for module in model.modules():
        if isinstance(module, CompilableBlock):
            module.compile(dynamic=True)
