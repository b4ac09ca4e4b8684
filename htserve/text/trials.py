"""Tries each grammar as a rank would, in a process that can be stopped.

llguidance's own limits count what it builds, and some of its work is quadratic in that: `a?` written 45,000 times stays
within them, and takes half a minute and gigabytes. Only the end of its process interrupts it.
"""

import contextlib
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection, Pipe

from llguidance import LLTokenizer
from msgspec import msgpack

from htserve.errors import UserError
from htserve.text.guidance import fault_of, index_vocabulary, start_matcher
from htserve.text.vocabulary import Vocabulary

MAX_COMPILE_SECONDS = 2  # of processor time; a rank would take as long, and every running request would wait for it


class TooSlow(UserError):
    """The trial was stopped at the limit."""


class Trials:
    """Safe to share between threads, which take turns. The process starts in the background, and ends with its pipe."""

    def __init__(self, vocabulary: Vocabulary, end_tokens: list[int]) -> None:
        self._setup = vocabulary, end_tokens
        self._turns = ThreadPoolExecutor(1, thread_name_prefix="trials")
        self._turns.submit(self._start)

    def fault(self, grammar: str) -> str:
        """Why the grammar cannot be enforced, or else "". Blocks."""
        return self._turns.submit(self._try, grammar).result()

    def _start(self) -> None:
        self._pipe, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=theirs.fileno(),
                process_group=0,  # out of Ctrl-C's reach
            )
        self._pipe.send_bytes(msgpack.encode(self._setup))

    def _try(self, grammar: str) -> str:
        if self._process.poll() is not None:
            self._start()
        try:
            self._pipe.send_bytes(grammar.encode())
            return self._pipe.recv_bytes().decode()
        except (EOFError, ConnectionError):
            if self._process.wait() != -signal.SIGPROF:
                raise
        raise TooSlow(f"the schema or grammar takes over {MAX_COMPILE_SECONDS} seconds to compile; simplify it")


def _answer_for_ever(pipe: Connection) -> None:
    vocabulary, end_tokens = msgpack.decode(pipe.recv_bytes(), type=tuple[Vocabulary, list[int]])
    index = index_vocabulary(vocabulary, end_tokens, bytes_only=True)
    while True:
        grammar = pipe.recv_bytes().decode()
        signal.setitimer(
            signal.ITIMER_PROF, MAX_COMPILE_SECONDS
        )  # nothing handles its signal, so that ends the process
        fault = _trial(index, grammar)
        signal.setitimer(signal.ITIMER_PROF, 0)
        pipe.send_bytes(fault.encode())


def _trial(index: LLTokenizer, grammar: str) -> str:
    """Takes a step, and takes it back. Returns the fault, if there is one."""
    matcher = start_matcher(index, grammar)
    allowed = int.from_bytes(matcher.compute_bitmask(), "little")
    if not matcher.is_stopped() and matcher.consume_token(allowed.bit_length() - 1):
        matcher.rollback(1)
    return (fault_of(matcher) or "llguidance gives no reason") if matcher.is_error() else ""


if __name__ == "__main__":
    with contextlib.suppress(EOFError, OSError):  # the front has gone
        _answer_for_ever(Connection(sys.stdin.fileno()))
