"""The rule that one thread calls a device's communicators, checked at every call."""

import threading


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

    def check(self) -> None:
        """After a violation it raises in every thread, since a helper's error might go unseen."""
        caller = threading.current_thread()
        self._owner = self._owner or caller
        if caller is not self._owner:
            self._violation = f"{caller.name} called a communicator of {self._owner.name}'s device"
        if self._violation:
            raise WrongThreadError(self._violation)

    def hand_over(self) -> None:
        """The present thread has made its last call, and the next caller takes its place."""
        self._owner = None
