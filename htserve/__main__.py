"""`python -m htserve` is the `htserve` command."""

import sys

from htserve.cli import main

sys.exit(main())
