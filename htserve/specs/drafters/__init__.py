"""Draft models that come in a file of their own, one kind a module."""

from typing import get_args

from htserve.specs.drafters.dflash import DFlash
from htserve.specs.drafters.dflash2 import DFlash2
from htserve.specs.drafters.dspark import DSpark
from htserve.specs.drafters.eagle3 import Eagle3
from htserve.specs.drafters.gemma4_assistant import Gemma4Assistant
from htserve.specs.drafters.separate import Separate
from htserve.specs.drafters.standalone import Standalone

AnySeparate = Eagle3 | DSpark | DFlash2 | DFlash | Gemma4Assistant | Standalone
KINDS: tuple[type[AnySeparate], ...] = get_args(AnySeparate)  # a file is of the first that recognizes it

__all__ = ["KINDS", "AnySeparate", "DFlash", "DFlash2", "DSpark", "Eagle3", "Gemma4Assistant", "Separate", "Standalone"]
