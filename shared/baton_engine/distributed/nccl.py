"""Non-blocking NCCL communicators, through the library that torch has loaded.

torch's own cannot be polled: their first operation holds the thread until every rank has come.
The signatures and constants are those of `nccl.h`.
"""

import ctypes
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from functools import cache

from torch import Tensor

from baton_engine.distributed.process_groups import PeerLostError

# Older releases kept an unfinished call in its thread's state, which the model's calls also use.
_OLDEST_VERSION = 22700
_SUCCESS = 0
_IN_PROGRESS = 7
_UINT8 = 1
_UNDEFINED = -(2**31)
_CONFIG_MAGIC = 0xCAFEBEEF
_CONFIG_VERSION = 21700
_MOST_BLOCKS = 8  # leaves the other processors to the model


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


class _Config(ctypes.Structure):
    """`ncclConfig_t` as of 2.17. NCCL reads `size` bytes, and takes defaults for later fields."""

    _fields_ = (
        ("size", c_size_t),
        ("magic", c_uint),
        ("version", c_uint),
        ("blocking", c_int),
        ("cga_cluster_size", c_int),
        ("min_ctas", c_int),
        ("max_ctas", c_int),
        ("net_name", c_char_p),
    )


# The data, its count and type, the peer, the communicator and the stream.
_POINT_TO_POINT = c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p
_ARGUMENTS: dict[str, tuple[type, ...]] = {
    "ncclGetVersion": (POINTER(c_int),),
    "ncclGetErrorString": (c_int,),
    "ncclGetUniqueId": (POINTER(_UniqueId),),
    "ncclCommInitRankConfig": (POINTER(c_void_p), c_int, _UniqueId, c_int, POINTER(_Config)),
    "ncclCommGetAsyncError": (c_void_p, POINTER(c_int)),
    "ncclCommAbort": (c_void_p,),
    "ncclSend": _POINT_TO_POINT,
    "ncclRecv": _POINT_TO_POINT,
}


@cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL("libnccl.so.2")
    for name, arguments in _ARGUMENTS.items():
        getattr(library, name).argtypes = arguments
    library.ncclGetErrorString.restype = c_char_p
    return library


def _check(result: int) -> None:
    if result not in (_SUCCESS, _IN_PROGRESS):
        raise PeerLostError(f"NCCL: {_library().ncclGetErrorString(result).decode()}")


def version() -> int:
    """Raises `OSError` if there is no library, or it is too old."""
    code = c_int()
    _check(_library().ncclGetVersion(byref(code)))
    if code.value < _OLDEST_VERSION:
        raise OSError(f"NCCL's version is {code.value}, and {_OLDEST_VERSION} is needed")
    return code.value


def new_unique_id() -> bytes:
    unique_id = _UniqueId()
    _check(_library().ncclGetUniqueId(byref(unique_id)))
    return bytes(unique_id)


class Handle:
    """A communicator on the current GPU. Each call returns at once, and may still be in progress.

    While one is, only `is_in_progress` and `abort` are allowed.
    """

    def __init__(self) -> None:
        self.pointer = c_void_p()

    def connect(self, unique_id: bytes, rank: int, size: int) -> None:
        config = _Config(
            size=ctypes.sizeof(_Config),
            magic=_CONFIG_MAGIC,
            version=_CONFIG_VERSION,
            blocking=0,
            cga_cluster_size=_UNDEFINED,
            min_ctas=_UNDEFINED,
            max_ctas=_MOST_BLOCKS,
        )
        known = _UniqueId.from_buffer_copy(unique_id)
        _check(_library().ncclCommInitRankConfig(byref(self.pointer), size, known, rank, config))

    def is_in_progress(self) -> bool:
        """Whether the last call has yet to connect, or to launch its kernel."""
        state = c_int()
        _check(_library().ncclCommGetAsyncError(self.pointer, byref(state)))
        _check(state.value)
        return state.value == _IN_PROGRESS

    def send(self, data: Tensor, peer: int, stream: int) -> None:
        _check(_library().ncclSend(data.data_ptr(), len(data), _UINT8, peer, self.pointer, stream))

    def receive(self, data: Tensor, peer: int, stream: int) -> None:
        _check(_library().ncclRecv(data.data_ptr(), len(data), _UINT8, peer, self.pointer, stream))


def abort(handles: list[Handle]) -> None:
    """As a group, or freeing the first one's memory could wait for a kernel of the second."""
    library = _library()
    library.ncclGroupStart()
    for handle in handles:
        if handle.pointer:
            library.ncclCommAbort(handle.pointer)  # nothing more could be done about an error
            handle.pointer = c_void_p()
    library.ncclGroupEnd()
