"""How NCCL is set up for a plan. It reads all of this from the environment."""

import shutil

from htserve.children import unless_set
from htserve.planning.figures import MIB
from htserve.planning.plan import Plan

SHARED_MEMORY = "/dev/shm"
CONNECTION_BYTES = 9_637_888  # in shared memory, for one channel from one rank to another
N_CHANNELS = 4  # over PCIe, NCCL opens two or four

DEFAULTS = {
    # Over PCIe, peer-to-peer hangs behind an IOMMU or ACS and with some drivers, though NVML calls it supported.
    "NCCL_P2P_LEVEL": "NVL",
    "NCCL_CUMEM_HOST_ENABLE": "0",  # it may fail without peer-to-peer before CUDA 13, and in Docker
    "TORCH_DIST_USE_NCCL2": "0",  # from torch 2.15 on, "nccl" is a rewrite whose memory has not been measured
}
NO_OTHER_LISTENERS = {"NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0"}
SOCKETS = {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"}


def nccl_environment(sockets: bool, interface: str = "lo") -> dict[str, str]:
    """The user's own settings replace the defaults, and nothing else."""
    network = {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}
    if interface != "lo":  # NCCL takes a name as a prefix unless it starts with =
        network |= {"NCCL_SOCKET_IFNAME": f"={interface}", "NCCL_SOCKET_FAMILY": "AF_INET"}
    return unless_set(DEFAULTS) | network | NO_OTHER_LISTENERS | (SOCKETS if sockets else {})


def shared_memory_advice(plan: Plan) -> str | None:
    """If /dev/shm may lack NCCL's share. That explains a failure but predicts none, since NVLink needs no share."""
    n_connections = N_CHANNELS * (len(plan.ranks) + (len(plan.ranks) - 1) * plan.pipeline_parallel)
    needed, free = n_connections * CONNECTION_BYTES, shutil.disk_usage(SHARED_MEMORY).free
    if free >= needed:
        return None
    return (
        f"NCCL needs up to {needed // MIB} MiB in {SHARED_MEMORY}, which has {free // MIB} MiB free. "
        "In Docker, pass --shm-size 1g."
    )
