"""Options that keep all weights on the cards. tests/offload has the plans that spill."""

import functools

from htserve import planning

Options = functools.partial(planning.Options, cpu_offload_gb=0)
