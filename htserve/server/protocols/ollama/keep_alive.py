"""How long a request wants its model to stay awake."""

import math
import re
from typing import Annotated

from msgspec import Meta

from htserve.errors import UserError
from htserve.server.service import Service

DURATION_PART = re.compile(r"(\d+(?:\.\d+)?)(ms|s|m|h)")
UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}

KeepAlive = Annotated[float | str, Meta(description='Seconds, or as "1h30m". Negative is for ever.')]


def seconds_of(keep_alive: float | str | None) -> float | None:
    if isinstance(keep_alive, str):
        size = keep_alive.removeprefix("-") + "s" * keep_alive[-1:].isdecimal()
        if not size or DURATION_PART.sub("", size):
            raise UserError(f'keep_alive is {keep_alive!r:.40}. Give seconds, or a duration such as "5m".')
        seconds = sum(float(number) * UNIT_SECONDS[unit] for number, unit in DURATION_PART.findall(size))
        keep_alive = -seconds if keep_alive.startswith("-") else seconds
    return math.inf if keep_alive is not None and keep_alive < 0 else keep_alive


async def keep(service: Service, seconds: float | None) -> None:
    """What a request without a prompt is for."""
    if seconds == 0:
        await service.engine.sleep()
    else:
        service.engine.keep_awake(seconds)
        await service.wake()
