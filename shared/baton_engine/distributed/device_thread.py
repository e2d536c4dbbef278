"""The rule that one thread calls a device's communicators, checked at every call."""

import threading

from torch import Tensor


class WrongThreadError(AssertionError):
    """A bug in Baton. It is no `RuntimeError`, so that nothing takes it for a lost peer."""


class DeviceThread:
    """The thread that may call one device's communicators. The first to call becomes it.

    NCCL does not notice a second thread, and may hang much later. gloo is checked in the same way,
    so that tests without a GPU find the mistake.
    """

    def __init__(self) -> None:
        self._owner: threading.Thread | None = None
        self._violation: str | None = None
        self._is_loading = True

    def check(self) -> None:
        """After a violation it raises in every thread, since a helper's error might go unseen."""
        caller = threading.current_thread()
        self._owner = self._owner or caller
        if caller is not self._owner:
            self._violation = f"{caller.name} called a communicator of {self._owner.name}'s device"
        if self._violation:
            raise WrongThreadError(self._violation)

    def check_collective(self, x: Tensor) -> None:
        """While a rank loads, helper threads may exchange host tensors, which go by gloo."""
        if not (self._is_loading and x.is_cpu):
            self.check()

    def hand_over(self) -> None:
        """The rank has loaded, and the next thread to call is the one that runs its steps."""
        self._is_loading = False
        self._owner = None
