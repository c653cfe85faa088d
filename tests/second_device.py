"""A device that computes on the CPU, but refuses what a GPU refuses: its tensors do not mix with the host's.

It registers a backend with torch, so import it only in a process of its own.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("stand_in")
torch.stand_in.get_amp_supported_dtype = lambda: [torch.bfloat16]
DEVICE = torch.device("stand_in", 0)
aten = torch.ops.aten
_COPIES = aten._to_copy, aten.copy_, aten.to
_INDEXING = aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_
_FILLS = aten.fill_, aten.masked_fill, aten.masked_fill_


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        with torch.inference_mode(values.is_inference()):
            made = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=DEVICE, **layout)
        made.on_host = values
        return made

    def __repr__(self):
        return f"OnDevice({self.on_host})"

    def tolist(self):
        return self.on_host.tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})


def _run(func, args, kwargs):
    given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    is_here, wanted = any(isinstance(x, OnDevice) for x in given), kwargs.get("device")
    if not is_here and (wanted is None or wanted.type == "cpu"):
        return func(*args, **kwargs)
    if func.has_kernel_for_dispatch_key("CompositeImplicitAutograd"):  # seen whole in inference mode
        with SecondDevice():
            return func.decompose(*args, **kwargs)
    if func.overloadpacket not in _COPIES:
        checked = [args[0], *args[2:3]] if func.overloadpacket in _INDEXING else given
        takes_scalars = torch.Tag.pointwise in func.tags or func.overloadpacket in (*_INDEXING, *_FILLS)
        if is_here and any(not isinstance(x, OnDevice) and (x.ndim or not takes_scalars) for x in checked):
            raise RuntimeError(f"{func}: tensors of the host and of the device are mixed")
        if kwargs.get("generator") is not None:
            raise RuntimeError(f"{func}: the generator is the host's")
    plain, settings = tree_map_only(OnDevice, lambda x: x.on_host, (args, kwargs))
    result = func(*plain, **settings | ({} if wanted is None else {"device": torch.device("cpu")}))
    if func._schema.is_mutable and torch.Tag.inplace_view not in func.tags:
        return kwargs.get("out", args[0])
    if wanted is not None and wanted.type == "cpu":
        return result
    result = tree_map_only(torch.Tensor, OnDevice, result)
    return return_and_correct_aliasing(func, args, kwargs, result) if func._schema.is_mutable else result


class SecondDevice(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})


# `torch.tensor` goes past every mode, to these.
@torch.library.impl("aten::empty_strided", "PrivateUse1")
def _empty(size, stride, dtype=None, **_):
    return OnDevice(torch.empty_strided(size, stride, dtype=dtype))


@torch.library.impl("aten::_copy_from", "PrivateUse1")
def _copy(source, target, non_blocking=False):
    target.on_host.copy_(source)
    return target
