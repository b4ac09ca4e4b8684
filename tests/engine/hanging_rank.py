"""A real rank whose link test hangs unless NCCL keeps to sockets, as with peer-to-peer behind an IOMMU."""

import os
import runpy
import threading

from htserve.distributed import rendezvous

if os.environ.get("NCCL_SHM_DISABLE") != "1":
    rendezvous.check_link = lambda *_: threading.Event().wait()
runpy.run_module("htserve.runtime", run_name="__main__")
