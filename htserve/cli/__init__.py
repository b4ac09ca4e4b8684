"""The commands and their output."""

import signal
import sys
from collections.abc import Sequence
from pkgutil import resolve_name

from htserve.cli.flags import make_parser
from htserve.errors import UserError


def main(argv: Sequence[str] | None = None) -> int:
    flags = make_parser().parse_args(argv)
    try:
        resolve_name(flags.handler)(flags)  # by name, so that a command imports only what it needs
    except UserError as error:
        print(f"htserve: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    return 0
