"""What a server says of itself, and so which lengths and tolerances to try it with."""

from contextlib import suppress
from typing import Self

from pydantic import BaseModel, TypeAdapter, ValidationError

from baton_cli.client.server import Inaccessible, Refusal, Server
from baton_cli.verify.tolerances import Precision, coarsest
from baton_core.generation import TIERS

_FAR_PAST_TOPK = 1024


class Worker(BaseModel):
    id: str
    role: str
    device: str
    ranks: int
    cp_size: int
    dp_size: int
    page_size: int
    chunk_size: int
    index_topk: int
    dtype: str
    kv_cache_dtype: str
    speculation: str
    kernels: str
    batch_invariant: bool
    prefix_cache: bool
    kv_bytes_sent: int
    refused_peers: dict[str, str]
    quantization: str = ""  # release 0.1.0 does not say
    tier_capacity_bytes: dict[str, int] = {}

    @property
    def precision(self) -> Precision:
        if "fp8" in self.kv_cache_dtype:
            return "fp8"
        return "float32" if self.dtype == "float32" else "bfloat16"

    def rounds_like(self, other: Self) -> bool:
        """A GPU's deterministic kernels give the same bits only within one layout."""
        if not (self.batch_invariant and other.batch_invariant and self.kernels == other.kernels):
            return False
        layouts = {(each.ranks, each.dp_size, each.cp_size) for each in (self, other)}
        return self.device == "cpu" or len(layouts) == 1


class Deployment(BaseModel):
    """The defaults stand for a server that lists no workers as Baton does."""

    workers: list[Worker] = []
    precision: Precision = "bfloat16"
    quantization: str = ""  # of the weights
    is_exact: bool = False  # whether every path through it should give the same bits
    page_size: int = 16
    chunk_size: int = 0  # these two are 0 if there is none, or it is not known
    index_topk: int = 0
    speculation: str = ""

    @classmethod
    async def of(cls, server: Server) -> Self:
        workers: list[Worker] | None = None
        with suppress(Refusal, ValidationError):
            workers = TypeAdapter(list[Worker]).validate_python(await server.call("/workers"))
        if workers is None:
            return cls()
        if not (decoders := [worker for worker in workers if worker.role == "decode"]):
            raise Inaccessible(f"{server.url} has no decode worker up")
        return cls(
            workers=workers,
            precision=coarsest(worker.precision for worker in workers),
            quantization=max(worker.quantization for worker in workers),
            is_exact=all(worker.rounds_like(workers[0]) for worker in workers),
            page_size=decoders[0].page_size,
            chunk_size=max(0, *(worker.chunk_size for worker in workers)),
            index_topk=decoders[0].index_topk,
            speculation=max(worker.speculation for worker in decoders),
        )

    @property
    def tiers(self) -> list[str]:
        """Those beyond the device that every decode worker has."""
        sizes = [worker.tier_capacity_bytes for worker in self.of_role("decode")]
        return [tier for tier in TIERS[1:] if sizes and all(tier in each for each in sizes)]

    def of_role(self, role: str) -> list[Worker]:
        return [worker for worker in self.workers if worker.role == role]

    def cp_size(self, role: str) -> int:
        return max((worker.cp_size for worker in self.of_role(role)), default=1)

    def lengths(self, new_tokens: int) -> list[int]:
        """Of prompts that end, or whose replies end, on each side of a page and of index_topk."""
        page = self.page_size
        topk = self.index_topk
        lengths = {page - 1, page + 2, max(3 * page, 48) + 1}
        if topk:
            lengths |= {topk - new_tokens, topk - 1, topk + 2, topk + min(2 * topk, _FAR_PAST_TOPK)}
        return sorted(length for length in lengths if length > 2)

    def __str__(self) -> str:
        if not self.workers:
            return "It lists no workers, so its precision is taken to be bfloat16."
        facts = [
            f"{len(self.of_role('prefill'))} prefill and {len(self.of_role('decode'))} decode",
            self.precision,
            f"{self.quantization} weights" if self.quantization else "",
            "batch-invariant" if self.is_exact else "",
            f"pages of {self.page_size}",
            f"chunks of {self.chunk_size}" if self.chunk_size else "",
            f"index_topk {self.index_topk}" if self.index_topk else "",
            self.speculation,
        ]
        return f"Workers: {', '.join(filter(None, facts))}."
