"""The commands and their output."""

import signal
import sys
from collections.abc import Sequence
from pkgutil import resolve_name

from htserve.cli.flags import parse_flags
from htserve.errors import UserError


def main(argv: Sequence[str] | None = None) -> int:
    try:
        flags = parse_flags(sys.argv[1:] if argv is None else argv)
        resolve_name(flags.handler)(flags)  # by name, so that a command imports only what it needs
    except UserError as error:
        print(f"htserve: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    return 0
