from collections.abc import Callable

from torch import Tensor

from baton_kernels.operands import (
    Compression,
    Entries,
    HyperWeights,
    Matrix,
    Norm,
    Paged,
    Rotation,
    SamplingRows,
    TokenMap,
)

def instruction_sets() -> dict[str, object]: ...

class Recorder:
    def __init__(self, context: Context, /) -> None: ...
    def run(self, function: Callable[[], Tensor], /) -> Tensor: ...
    def replay(self) -> None: ...

class Context:
    def __init__(self, instruction_set: object, bfloat16: bool, threads: int, /) -> None: ...
    @property
    def panel_width(self) -> int: ...
    def pack(self, weight: Tensor, scales: Tensor | None, target: Matrix, /) -> None: ...
    def embed(self, table: Matrix, tokens: Tensor, /) -> Tensor: ...
    def linear(self, x: Tensor, weight: Matrix, /) -> Tensor: ...
    def linear_per_head(self, x: Tensor, weight: Matrix, /) -> Tensor: ...
    def swiglu(self, x: Tensor, gate: Matrix, up: Matrix, limit: float, /) -> Tensor: ...
    def experts(
        self,
        x: Tensor,
        chosen: Tensor,
        weights: Tensor,
        gate: Matrix,
        up: Matrix,
        down: Matrix,
        limit: float,
        float64: bool,
        /,
    ) -> Tensor: ...
    def scale(self, x: Tensor, factor: float, /) -> Tensor: ...
    def add(self, x: Tensor, y: Tensor, factor: float, /) -> Tensor: ...
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, /) -> Tensor: ...
    def rotate(self, x: Tensor, positions: Tensor, table: Tensor, interleaved: bool, /) -> None: ...
    def update_streams(self, streams: Tensor, update: Tensor, mixing: Tensor, /) -> Tensor: ...
    def merge_streams(
        self, streams: Tensor, hyper: HyperWeights, weight: Tensor, eps: float, /
    ) -> tuple[Tensor, Tensor]: ...
    def compress(
        self, compression: Compression, tokens: TokenMap, slots: Tensor, table: Tensor, /
    ) -> None: ...
    def write_cache(
        self,
        cache: Paged,
        slots: Tensor,
        x: Tensor,
        norm: Norm | None,
        rotation: Rotation | None,
        /,
    ) -> None: ...
    def gather_pages(self, source: Tensor, pages: Tensor, out: Tensor, /) -> None: ...
    def scatter_pages(self, target: Tensor, pages: Tensor, data: Tensor, /) -> None: ...
    def attention(
        self,
        queries: Tensor,
        keys: Paged,
        values: Paged,
        tokens: TokenMap,
        scale: float,
        window: int | None,
        /,
    ) -> Tensor: ...
    def select_keys(
        self, queries: Tensor, head_weights: Tensor, keys: Paged, tokens: TokenMap, count: int, /
    ) -> Tensor: ...
    def latent_attention(
        self,
        latent_queries: Tensor,
        rope_queries: Tensor,
        latents: Paged,
        rope_keys: Paged,
        tokens: TokenMap,
        selected: Tensor | None,
        scale: float,
        /,
    ) -> Tensor: ...
    def compressed_attention(
        self,
        queries: Tensor,
        recent: Entries,
        window: int,
        compressed: Entries | None,
        selected: Tensor | None,
        sinks: Tensor,
        table: Tensor,
        eps: float,
        scale: float,
        /,
    ) -> Tensor: ...
    def route_softmax(self, logits: Tensor, count: int, /) -> tuple[Tensor, Tensor]: ...
    def route_grouped(
        self,
        logits: Tensor,
        bias: Tensor,
        groups: int,
        kept_groups: int,
        count: int,
        normalise: bool,
        scale: float,
        /,
    ) -> tuple[Tensor, Tensor]: ...
    def route_softplus(
        self, logits: Tensor, bias: Tensor, count: int, scale: float, /
    ) -> tuple[Tensor, Tensor]: ...
    def route_hashed(
        self, logits: Tensor, table: Tensor, tokens: Tensor, scale: float, /
    ) -> tuple[Tensor, Tensor]: ...
    def sample(self, logits: Tensor, rows: SamplingRows, /) -> Tensor: ...
    def logprobs(
        self, logits: Tensor, tokens: Tensor, count: int, /
    ) -> tuple[Tensor, Tensor, Tensor]: ...
