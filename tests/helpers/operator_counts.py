"""Counts, on any device, the work that a GPU would launch or wait for."""

from collections import Counter

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

READ_METHODS = {
    *(Tensor.numpy, Tensor.tolist, Tensor.item, Tensor.__array__),
    *(Tensor.__bool__, Tensor.__int__, Tensor.__index__, Tensor.__float__),
    *(Tensor.nonzero, torch.nonzero, Tensor.masked_select, torch.unique, Tensor.unique),
}


class HostReadCounter(TorchFunctionMode):
    """Counts, by name, the calls that need a tensor's values on the host."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in READ_METHODS:
            self.counts[func.__name__] += 1
        elif func in (Tensor.__getitem__, Tensor.__setitem__):
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(getattr(index, "dtype", None) == torch.bool for index in indices):
                self.counts["boolean index"] += 1
        return func(*args, **kwargs or {})


class DeviceSimulator(TorchDispatchMode):
    """Treats the meta device as a GPU, and records its transfers and launches.

    A launch is an operator that writes device memory, so a view or an allocation is none.
    Downloads are filled with the value 2.
    """

    def __init__(self):
        super().__init__()
        self.transfers = []
        self.launches = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.__name__.startswith(("to.", "_to_copy")):
            devices = [value for value in (*args, *kwargs.values()) if type(value) is torch.device]
            if devices and devices[0].type != args[0].device.type:
                self.transfers.append(devices[0].type)
                if args[0].is_meta:
                    return torch.full(args[0].shape, 2, dtype=args[0].dtype)
                return func(*args, **kwargs)
        output = func(*args, **kwargs)
        if func.__name__.startswith("scaled_dot_product_attention"):  # the fused kernels' layout
            output = output.transpose(1, 2).contiguous().transpose(1, 2)
        input_storages = _find_meta_storages(args)
        is_mutation = func._schema.is_mutable and input_storages
        if "empty" not in func.__name__ and (
            is_mutation or _find_meta_storages(output) - input_storages
        ):
            self.launches[func.__name__] += 1
        return output


def _find_meta_storages(values):
    tensors = [value for value in tree_leaves(values) if isinstance(value, Tensor)]
    return {tensor.untyped_storage()._cdata for tensor in tensors if tensor.is_meta}
