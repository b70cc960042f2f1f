"""A simulated accelerator, on which the tests find what the CPU hides. It is no GPU.

`device.cpp` is the device, and `backend.py` registers it with torch as ``torch.sim``. `process_group.py` stands in for
NCCL, and `accelerator.py` gives it to Lightning. It has no streams, fragmentation, autocast or sparse tensors.

"""
