"""The program of the grammar processes: `python -m` this, SOCKET FOLDER VOCAB_SIZE STOP_TOKEN..."""

import ctypes
import gc
import os
import resource
import signal
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path

from msgspec import msgpack

from baton_core.errors import RequestError
from baton_decode.grammars.constraint import Constraint, Grammars
from baton_decode.grammars.messages import Advance, Command, Compile, Fork, Reply

COMPILING_BYTES = 512 << 20
MATCHING_BYTES = 2 << 30  # it grows by kilobytes for each character of a bounded string
STACK_BYTES = 64 << 20
_ORPHAN_SECONDS = 10  # of CPU for a command; the worker enforces less, for as long as it lives
_PR_SET_CHILD_SUBREAPER = 36


class Server:
    def __init__(self, connection: Connection, grammars: Grammars) -> None:
        self._connection = connection
        self._grammars = grammars
        self._constraint: Constraint
        self._decoder = msgpack.Decoder(Command)

    def serve(self) -> None:
        """Until the worker hangs up."""
        with suppress(EOFError, ConnectionError):
            while True:
                command = self._decoder.decode(self._connection.recv_bytes())
                signal.setitimer(signal.ITIMER_PROF, _ORPHAN_SECONDS)
                try:
                    reply = self._run(command)
                except RequestError as error:
                    reply = Reply(error=str(error))
                if reply:
                    reply.cpu_seconds = time.process_time()
                    self._connection.send_bytes(msgpack.encode(reply))

    def _run(self, command: Command) -> Reply | None:
        match command:
            case Fork():
                return self._fork()
            case Compile(grammar):
                self._constraint = self._grammars.compile(grammar)
                _limit_growth(MATCHING_BYTES)
                return Reply()
            case Advance(tokens, drafts):
                return self._advance(tokens, drafts)

    def _advance(self, tokens: list[int], drafts: list[int] | None) -> Reply:
        constraint = self._constraint
        reply = Reply()
        while reply.consumed < len(tokens) and not constraint.finished:
            constraint.advance(tokens[reply.consumed])
            reply.consumed += 1
        reply.finished = constraint.finished
        if drafts is not None and not reply.finished:
            reply.masks = constraint.masks(drafts)
        return reply

    def _fork(self) -> Reply | None:
        """Only the new process replies."""
        connection = Connection(recv_handle(self._connection))
        try:
            is_parent = os.fork() != 0
        except OSError as error:
            is_parent = True
            with suppress(ConnectionError):
                cause = f"The worker cannot start a process for the grammar: {error.strerror}."
                connection.send_bytes(msgpack.encode(Reply(error=cause)))
        if is_parent:
            connection.close()
            return None
        self._connection.close()
        self._connection = connection
        return Reply(pid=os.getpid())


def _confine() -> None:
    """Forks inherit all of this."""
    _limit_growth(COMPILING_BYTES)
    _set_limit(resource.RLIMIT_STACK, STACK_BYTES)
    _set_limit(resource.RLIMIT_CORE, 0)
    with suppress(OSError):  # if the machine runs out of memory, these go before a worker does
        Path("/proc/self/oom_score_adj").write_text("1000")
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a draining worker still needs its masks
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the forks
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)  # and those that outlive their parent


def _limit_growth(most_bytes: int) -> None:
    data_pages = int(Path("/proc/self/statm").read_text().split()[5])
    _set_limit(resource.RLIMIT_DATA, data_pages * resource.getpagesize() + most_bytes)


def _set_limit(kind: int, value: int) -> None:
    _, ceiling = resource.getrlimit(kind)
    allowed = value if ceiling == resource.RLIM_INFINITY else min(value, ceiling)
    resource.setrlimit(kind, (allowed, ceiling))


def main(socket: str, folder: str, vocab_size: str, *stop_tokens: str) -> None:
    grammars = Grammars(Path(folder), int(vocab_size), frozenset(map(int, stop_tokens)))
    with suppress(RequestError):  # then each grammar is refused for that reason
        _ = grammars.tokenizer
    _confine()
    gc.freeze()  # a collection would copy the shared pages into every fork
    Server(Connection(int(socket)), grammars).serve()
    os._exit(0)  # so would a tidy exit


if __name__ == "__main__":
    main(*sys.argv[1:])
