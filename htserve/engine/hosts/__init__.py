"""Several hosts. Node 0 plans, serves HTTP and runs the `Hub`; every other runs a `Node`, which starts ranks for it.

This is the control plane only: plans, steps and reports. Tensors cross through torch.distributed.
"""
