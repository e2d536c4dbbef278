"""GLM-5: DeepSeek-V3.2 with interleaved RoPE in the indexer.

From 5.2, most layers have no indexer, and attend to what the latest indexer selected.
"""

from dataclasses import replace
from functools import cached_property
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, PositiveInt, model_validator
from torch import Tensor

from baton_engine.models.batch import Batch
from baton_engine.models.decoder import BuildOptions, Decoder
from baton_engine.models.deepseek import model as deepseek
from baton_engine.models.deepseek.attention import LatentAttention
from baton_engine.models.deepseek.config import IndexerShape, SparseConfig
from baton_engine.weights.loader import Loader
from baton_kernels import Activations

_SELECTED = "selected"  # in `Batch.shared`: positions [own tokens, index_topk]


class GlmConfig(SparseConfig):
    default_positions: ClassVar[int] = 202_752

    rms_norm_eps: float = 1e-5
    indexer_rope_interleave: Literal[True] = True
    index_share_for_mtp_iteration: bool = False
    # Three ways to say which layers have an indexer, in order of precedence.
    indexer_types: list[Literal["full", "shared"]] | None = None
    index_topk_pattern: Annotated[str, Field(pattern="^[FS]+$")] | None = None
    index_topk_freq: PositiveInt = 1
    index_skip_topk_offset: int = 2

    @model_validator(mode="after")
    def _check_indexers(self) -> Self:
        keys = "indexer_types, index_topk_pattern or index_topk_freq"
        if len(self._has_indexer) < self.num_hidden_layers:
            raise ValueError(f"{keys} must cover each of num_hidden_layers")
        if not self._has_indexer[0]:
            raise ValueError(f"{keys} must give the first layer an indexer")
        return self

    @property
    def latent_norm_eps(self) -> float:
        """As in SGLang and vLLM."""
        return self.rms_norm_eps

    def indexer_of(self, layer: int) -> IndexerShape | None:
        is_mtp = layer >= self.num_hidden_layers
        return super().indexer_of(layer) if is_mtp or self._has_indexer[layer] else None

    @cached_property
    def _has_indexer(self) -> list[bool]:
        if self.indexer_types is not None:
            return [each == "full" for each in self.indexer_types]
        if self.index_topk_pattern is not None:
            return [each == "F" for each in self.index_topk_pattern]
        first = self.index_skip_topk_offset - 1  # the layer from which the period is counted
        layers = range(self.num_hidden_layers)
        return [max(layer - first, 0) % self.index_topk_freq == 0 for layer in layers]


class SharedAcrossLayers(LatentAttention):
    def select(self, x: Activations, q_a: Activations, batch: Batch) -> Tensor | None:
        selected = super().select(x, q_a, batch)
        if selected is not None:
            batch.shared[_SELECTED] = selected
        return batch.shared.get(_SELECTED)


class SharedAcrossDrafts(LatentAttention):
    """The MTP layer selects for a request's last verified token, and its drafts reuse that.

    So no draft attends to a draft, and that needs a selection even when the context is short.
    """

    def select(self, x: Activations, q_a: Activations, batch: Batch) -> Tensor | None:
        assert self.indexer
        if _SELECTED not in batch.shared:
            batch.shared[_SELECTED] = self.indexer(x, q_a, batch)
        return batch.shared[_SELECTED]


def build(load: Loader, config: GlmConfig, options: BuildOptions) -> Decoder:
    in_mtp = SharedAcrossDrafts if config.index_share_for_mtp_iteration else LatentAttention
    return deepseek.build(load, config, options, SharedAcrossLayers, in_mtp)


GLM = replace(deepseek.V32, architecture="GlmMoeDsaForCausalLM", config=GlmConfig, build=build)
