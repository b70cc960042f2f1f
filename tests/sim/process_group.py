"""Registers "simccl", which stands in for NCCL: gloo over loopback, for tensors on the simulated device alone.

As under NCCL, torch refuses a host tensor, and sends pickled objects through the device's memory.
"""

import warnings

import torch
import torch.distributed as dist

from sim.backend import DEVICE


def _gloo(boxed_group):
    return dist.ProcessGroup.unbox(boxed_group)._get_backend(torch.device(DEVICE))


def _communicate(tensors, send):
    """Calls ``send`` with contiguous copies of ``tensors`` on the host, and writes those back."""
    with torch.inference_mode(False):  # gloo's own threads write to the copies
        views = [torch.ops.sim.host_view(tensor) for tensor in tensors]
        copies = [view.clone(memory_format=torch.contiguous_format) for view in views]
        send(copies).wait()
        for view, copy in zip(views, copies):
            view.copy_(copy)


def _finished(result):
    future = torch.futures.Future()
    future.set_result(result)
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()


def _all_reduce(tensors, group, operation, *_, **__):
    kind = dist.ReduceOp.RedOpType(operation.op())
    is_mean = kind == dist.ReduceOp.AVG  # which NCCL has, and gloo has not
    _communicate(tensors, lambda copies: _gloo(group).allreduce(copies, dist.ReduceOp.SUM if is_mean else kind))
    for tensor in tensors if is_mean else ():
        tensor.copy_(tensor / _gloo(group).size())
    return tensors, _finished(tensors)


def _broadcast(tensors, group, root, *_, **__):
    _communicate(tensors, lambda copies: _gloo(group).broadcast(copies[0], root))
    return tensors, _finished(tensors)


def _all_gather(outputs, inputs, group, *_, **__):
    _communicate([*outputs[0], *inputs], lambda copies: _gloo(group).allgather([copies[:-1]], copies[-1:]))
    return outputs, _finished(outputs[0])


def _barrier(_, group, *__, **___):
    _gloo(group).barrier().wait()
    torch.sim.synchronize()
    return _finished([])


dist.Backend.register_backend("simccl", dist.ProcessGroupGloo, devices=["sim"])
_kernels = torch.library.Library("c10d", "IMPL")
with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # that they override torch's
    _kernels.impl("allreduce_", _all_reduce, "PrivateUse1")
    _kernels.impl("broadcast_", _broadcast, "PrivateUse1")
    _kernels.impl("allgather_", _all_gather, "PrivateUse1")
    _kernels.impl("barrier", _barrier, "PrivateUse1")
