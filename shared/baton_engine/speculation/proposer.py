"""What a proposer answers: which tokens shall be verified next?"""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from baton_engine.models.decoder import Decoder
from baton_engine.scheduling.plan import SampleSpec
from baton_engine.step.inputs import Forward, StepInputs, StepShape
from baton_engine.step.requests import RequestTable


@dataclass(frozen=True, slots=True)
class Verified:
    """A step whose drafts have been checked, as it stands on the device."""

    inputs: StepInputs
    shape: StepShape
    forward: Forward
    sampled: Tensor  # [N]
    last_rows: Tensor  # [D], into N: the row whose token ends each request's accepted run
    requests: Tensor  # [D]
    positions: Tensor  # [D], of that token


class Proposer:
    """Lives on each rank. This one proposes nothing.

    A subclass proposes either on the device or on the host, and overrides those methods.
    """

    # If so, it is given each request's tokens, and steps wait for it and do not overlap.
    runs_on_host: ClassVar[bool] = False

    def __init__(self, model: Decoder, requests: RequestTable, drafts: int) -> None:
        self.model = model
        self.requests = requests
        self.drafts = drafts  # the most for one request

    def propose_on_device(self, step: Verified) -> list[Tensor]:
        """Each draft [D] in turn. A CUDA graph may capture this, so it must read no tensor."""
        return []

    def add_request(self, spec: SampleSpec) -> None:
        pass

    def remove_request(self, request_row: int) -> None:
        pass

    def propose_on_host(self, request_row: int, new_tokens: list[int]) -> list[int]:
        return []
