"""Tries each grammar as a rank would, in a process that can be stopped.

llguidance's own limits count what it builds, and some of its work is quadratic in that: `a?` written 45,000 times stays
within them, and takes half a minute and gigabytes. Only the end of its process interrupts it.
"""

import contextlib
import ctypes
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection, Pipe

from llguidance import LLTokenizer
from msgspec import msgpack

from htserve.children import child_command, child_environment
from htserve.errors import UserError
from htserve.text.guidance import fault_of, index_vocabulary, start_matcher
from htserve.text.vocabulary import Vocabulary

MAX_COMPILE_SECONDS = 5  # of processor time; a rank would take as long, and every new grammar would wait for it
MAX_WAIT_SECONDS = 60  # by the clock, for a process that is stopped or stuck
PR_SET_PDEATHSIG = 1


class Stopped(UserError):
    """The trial ended its process without a verdict."""


class Trials:
    """Safe to share between threads, which take turns. The process starts in the background, and again if it ends."""

    def __init__(self, vocabulary: Vocabulary, end_tokens: list[int]) -> None:
        self._setup = vocabulary, end_tokens
        self._process: subprocess.Popen[bytes] | None = None
        self._turns = ThreadPoolExecutor(1, thread_name_prefix="trials")  # the process ends with this thread
        self._turns.submit(self._try, "")  # only to start it

    def fault(self, grammar: str) -> str:
        """Why the grammar cannot be enforced, or else "". Blocks."""
        for _ in range(2):  # a death may have nothing to do with this grammar
            verdict = self._turns.submit(self._try, grammar).result()
            if isinstance(verdict, str):
                return verdict
            if verdict == -signal.SIGPROF:
                raise Stopped(f"the schema or grammar takes over {MAX_COMPILE_SECONDS} seconds to compile; simplify it")
        raise Stopped("the compiler died twice on this schema or grammar, perhaps for lack of memory; simplify it")

    def close(self) -> None:
        """Fails the trials that are left, so that a server that is stopping need not wait for them."""
        self._turns.shutdown(wait=False, cancel_futures=True)
        if self._process:
            self._process.kill()

    def _try(self, grammar: str) -> str | int:
        """The fault, or the exit status of a process that ended first."""
        messages = [grammar.encode()]
        if self._process is None or self._process.poll() is not None:
            self._pipe, self._process = _spawn()
            messages.insert(0, msgpack.encode(self._setup))
        watchdog = threading.Timer(MAX_WAIT_SECONDS, self._process.kill)
        watchdog.start()
        try:
            for message in messages:
                self._pipe.send_bytes(message)
            return self._pipe.recv_bytes().decode()
        except (EOFError, OSError):
            return self._process.wait()
        finally:
            watchdog.cancel()


def _spawn() -> tuple[Connection, subprocess.Popen[bytes]]:
    ours, theirs = Pipe()
    with theirs:
        return ours, subprocess.Popen(
            child_command(__name__),
            env=child_environment(),
            stdin=theirs.fileno(),
            process_group=0,  # out of Ctrl-C's reach
        )


def _answer_for_ever(pipe: Connection) -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)  # in a trial, it would not see its pipe close
    vocabulary, end_tokens = msgpack.decode(pipe.recv_bytes(), type=tuple[Vocabulary, list[int]])
    index = index_vocabulary(vocabulary, end_tokens, bytes_only=True)
    while True:
        grammar = pipe.recv_bytes().decode()
        signal.setitimer(signal.ITIMER_PROF, MAX_COMPILE_SECONDS)  # nothing handles SIGPROF, so it ends the process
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
