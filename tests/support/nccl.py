"""A stand-in for libnccl on host memory, behind real C function pointers.

It holds its caller to the rules for non-blocking communicators, and notes each breach.
"""

import ctypes
import itertools
import os
import struct
import threading
from collections import defaultdict, deque
from ctypes import CFUNCTYPE, POINTER, c_int, c_size_t, c_void_p
from dataclasses import dataclass

from baton_engine.distributed import nccl

REMOTE_ERROR, IN_PROGRESS = 6, 7


@dataclass
class Comm:
    unique_id: bytes
    rank: int
    size: int
    thread: threading.Thread
    call: object  # returns whether the last call is done, or None if that has been reported
    error: int = 0
    is_aborted: bool = False


class FakeNccl:
    def __init__(self):
        self.comms = {}
        self.breaches = []
        self.sent_bytes = 0
        self._pointers = itertools.count(1 << 40)  # too wide for a C int
        self._messages = defaultdict(deque)
        point_to_point = c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p
        functions = {
            "ncclGetVersion": (self._version, POINTER(c_int)),
            "ncclGetUniqueId": (self._unique_id, c_void_p),
            "ncclCommInitRankConfig": (
                *(self._init, POINTER(c_void_p), c_int, nccl._UniqueId, c_int, c_void_p),
            ),
            "ncclCommGetAsyncError": (self._state, c_void_p, POINTER(c_int)),
            "ncclSend": (self._send, *point_to_point),
            "ncclRecv": (self._receive, *point_to_point),
            "ncclCommAbort": (self._abort, c_void_p),
            "ncclGroupStart": (lambda: 0,),
            "ncclGroupEnd": (lambda: 0,),
        }
        self._callbacks = []
        for name, (function, *types) in functions.items():
            self._callbacks.append(CFUNCTYPE(c_int, *types)(function))
            setattr(self, name, ctypes.cast(self._callbacks[-1], CFUNCTYPE(c_int)))
        self.ncclGetErrorString = lambda code: f"error {code}".encode()

    def _version(self, out):
        out[0] = 22809
        return 0

    def _unique_id(self, out):
        ctypes.memmove(out, b"\0" + os.urandom(127), 128)
        return 0

    def _init(self, out, size, unique_id, rank, config):
        _, magic, _, blocking = struct.unpack("NIIi", ctypes.string_at(config, 20))
        if magic != 0xCAFEBEEF or blocking:
            self.breaches.append("the config is wrong")
        known = bytes(unique_id)

        def have_all_come():
            return sum(comm.unique_id == known for comm in list(self.comms.values())) == size

        out[0] = next(self._pointers)
        self.comms[out[0]] = Comm(known, rank, size, threading.current_thread(), have_all_come)
        return IN_PROGRESS

    def _comm(self, pointer):
        comm = self.comms[pointer]
        if comm.is_aborted:
            self.breaches.append("a call came after the abort")
        return comm

    def _state(self, pointer, out):
        comm = self._comm(pointer)
        if comm.call and comm.call():
            comm.call = None
        out[0] = comm.error or (IN_PROGRESS if comm.call else 0)
        return 0

    def _start(self, comm, call):
        if comm.call or comm.thread is not threading.current_thread():
            self.breaches.append("a call came during another, or from another thread")
        comm.call = call
        return IN_PROGRESS

    def _send(self, data, count, dtype, peer, pointer, stream):
        comm = self._comm(pointer)
        self._messages[comm.unique_id, comm.rank, peer].append(ctypes.string_at(data, count))
        self.sent_bytes += count
        return self._start(comm, lambda: True)

    def _receive(self, data, count, dtype, peer, pointer, stream):
        comm = self._comm(pointer)
        messages = self._messages[comm.unique_id, peer, comm.rank]
        if count > 1 and not messages:
            self.breaches.append("a receive came before its send")

        def has_arrived():
            if not messages:
                return False
            if len(messages[0]) != count:
                self.breaches.append("the sizes differ")
            ctypes.memmove(data, messages.popleft(), count)
            return True

        return self._start(comm, has_arrived)

    def _abort(self, pointer):
        self._comm(pointer).is_aborted = True
        return 0
