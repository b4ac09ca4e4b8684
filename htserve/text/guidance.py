"""Sets llguidance up, the same way in the front's trials and in the ranks."""

import re
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from htserve.text.vocabulary import Vocabulary

COMPILER_STACK_BYTES = 1 << 30  # address space, not memory; the limits on a grammar's size keep its depth within this
MAX_TOKEN_BYTES = 1000  # llguidance panics at a token of over 1,024, so no grammar allows a longer one
MAX_BREADTH = 2048  # see `is_broader`; a mask's time grows with its square, and every running request waits for it
# Each unit of breadth puts about four items in a row of the Earley parser, and one mask fills several rows.
_LIMITS = LLParserLimits(
    max_items_in_row=8 * MAX_BREADTH,
    step_max_items=128 * MAX_BREADTH,
    step_lexer_fuel=2048 * MAX_BREADTH,
    verbose_errors=False,
)
_LISTING = re.compile(r"\s*(\d* *\||\^|<non-verb)")  # the lines of an error that only show the grammar
_stack_size_lock = threading.Lock()  # Python has one such setting for the whole process


class _Pieces:
    """A vocabulary in the shape that llguidance reads."""

    def __init__(self, tokens: list[bytes], special_token_ids: list[int], eos_token_id: int) -> None:
        self.tokens = tokens
        self.special_token_ids = special_token_ids  # a grammar can name them, but its text never matches them
        self.eos_token_id = eos_token_id
        self.bos_token_id = None

    def __call__(self, text: bytes) -> list[int]:
        """It would tokenize forced text, but our grammars force none."""
        return []


def index_vocabulary(vocabulary: Vocabulary, end_tokens: Sequence[int], *, bytes_only: bool = False) -> LLTokenizer:
    """With `bytes_only` it leaves out longer tokens: that is quick, and still shows whether a grammar works."""
    special = {*vocabulary.control, *vocabulary.markers.values(), *end_tokens}
    pieces = [piece if len(piece) <= MAX_TOKEN_BYTES else b"" for piece in vocabulary.pieces]
    if bytes_only:
        pieces = [piece if len(piece) == 1 or token in special else b"" for token, piece in enumerate(pieces)]
    wrapper = TokenizerWrapper(_Pieces(pieces, sorted(special), end_tokens[0]))
    return LLTokenizer(wrapper, eos_token=list(end_tokens), slices=[] if bytes_only else None)


def start_matcher(index: LLTokenizer, grammar: str) -> LLMatcher:
    """Compiles in a thread of its own: llguidance recurses along references, and 1,000 overflow a usual stack."""
    with ThreadPoolExecutor(1) as pool, _stack_size_lock:
        usual = threading.stack_size(COMPILER_STACK_BYTES)
        try:
            compiled = pool.submit(LLMatcher, index, grammar, log_level=0, limits=_LIMITS)
        finally:
            threading.stack_size(usual)
    return compiled.result()


def fault_of(matcher: LLMatcher) -> str:
    """Why the matcher failed, in a line and without llguidance's listing of the grammar, or else ""."""
    lines = [line.strip() for line in matcher.get_error().splitlines() if not _LISTING.match(line)]
    fault = re.sub(r"^at \d+\(\d+\): ", "", " ".join(filter(None, lines)))[:400]
    return "no text can satisfy it" if fault == "NoExtensionBias" else fault
