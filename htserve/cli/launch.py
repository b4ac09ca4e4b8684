"""The first moment of `htserve serve`. It imports almost nothing, so that a rank starts before the planner does."""

from argparse import Namespace

from htserve.children import keep_bytecode
from htserve.standby import Standby


def serve(flags: Namespace) -> None:
    keep_bytecode()
    standby = Standby()
    try:
        if flags.model and flags.nnodes == 1:
            standby.prepare()
        from htserve.cli.serve import serve

        serve(flags, standby)
    finally:
        standby.close()
