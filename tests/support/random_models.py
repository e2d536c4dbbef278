"""Two random checkpoints of different shapes for each family.

An entry here puts a family into the HTTP parity test, the matrix, `baton verify` and the chaos run.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from pathlib import Path

import pytest

from baton_engine.models.registry import read_config
from tests.support import v4
from tests.support.checkpoints import OTHER_SHAPE, TOPK, add_byte_tokenizer
from tests.support.glm_mtp import GlmOracle
from tests.support.odd_checkpoints import CHATML, edit_tokenizer_config
from tests.support.oracle import Oracle
from tests.support.relatives import (
    as_written,
    in_fp8,
    with_int4_experts,
    write_glm,
    write_kimi_k2,
    write_kimi_k25,
    write_qwen,
)
from tests.support.v4_mtp import V4Oracle
from tools import random_v4


@dataclass(frozen=True)
class RandomModel:
    """It has `VOCAB` tokens, of which 2 ends a reply. Eight ranks divide its heads and experts."""

    write: Callable[[Path], Path]
    store: Callable[[Path], tuple[Path, Path]] = as_written  # the served folder, and its twin
    judge: Callable[[Path], Oracle] = Oracle  # of the twin
    lengths: tuple[int, ...] = (1, 6, 45)  # of prompts, on both sides of whatever matters
    flags: dict = field(default_factory=dict)  # that it needs in every test


@dataclass
class Written:
    model: RandomModel
    folder: Path
    twin: Path

    @cached_property
    def judge(self):
        return self.model.judge(self.twin)

    @cached_property
    def config(self):
        return read_config(self.folder)

    @property
    def speculation(self):
        return {"speculative_algorithm": "EAGLE" if self.config.draft_layers else "NGRAM"}


def _around(topk):
    return 1, topk - 1, topk + 1, 4 * topk


_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
_LARGE_EPS = {"rms_norm_eps": 0.05}  # so that a norm with another ε shows
_WIDER = {"hidden_size": 192, "num_attention_heads": 24, "num_hidden_layers": 3, **_LARGE_EPS}
_QWEN3_MOE = {"norm_topk_prob": True, "moe_intermediate_size": 24, "head_dim": 16}
_EIGHT_HEADS = {"num_attention_heads": 8}
GLM_5_2 = OTHER_SHAPE | _LARGE_EPS | {
    "num_hidden_layers": 6, "index_topk_freq": 3, "index_skip_topk_offset": 2,
    "indexer_types": ["full", "full", "shared", "shared", "full", "shared"],
    "shared_layers": (2, 3, 5), "index_share_for_mtp_iteration": True,
}  # fmt: skip

# fmt: off
RANDOM_MODELS = {
    "qwen2": (
        RandomModel(partial(write_qwen, model_type="qwen2", num_key_value_heads=2)),
        RandomModel(partial(write_qwen, model_type="qwen2", tie_word_embeddings=True,
                            rope_scaling=_YARN, **_WIDER)),
    ),
    "qwen3": (
        RandomModel(partial(write_qwen, model_type="qwen3", head_dim=32, num_key_value_heads=2,
                            tie_word_embeddings=True)),
        RandomModel(partial(write_qwen, model_type="qwen3", head_dim=16, **_WIDER), in_fp8),
    ),
    "qwen3_moe": (
        RandomModel(partial(write_qwen, model_type="qwen3_moe", num_key_value_heads=1,
                            num_experts=16, num_experts_per_tok=4, **_QWEN3_MOE)),
        RandomModel(partial(write_qwen, model_type="qwen3_moe", num_experts=24,
                            num_experts_per_tok=5, decoder_sparse_step=2, mlp_only_layers=[3],
                            **_QWEN3_MOE | _WIDER | {"num_hidden_layers": 6}), in_fp8),
    ),
    "glm": (
        RandomModel(partial(write_glm, **_EIGHT_HEADS), as_written, GlmOracle, _around(TOPK)),
        RandomModel(partial(write_glm, **GLM_5_2), in_fp8, GlmOracle,
                    _around(GLM_5_2["index_topk"])),
    ),
    "kimi_k2": (
        RandomModel(partial(write_kimi_k2, **_EIGHT_HEADS)),
        RandomModel(partial(write_kimi_k2, **OTHER_SHAPE), in_fp8),
    ),
    "kimi_k25": (
        RandomModel(partial(write_kimi_k25, **_EIGHT_HEADS), with_int4_experts),
        RandomModel(partial(write_kimi_k25, **OTHER_SHAPE | _LARGE_EPS
                            | {"moe_intermediate_size": 64}), with_int4_experts),
    ),
    # On both sides of a group of 4, the window, 4 × index_topk, and one and two groups of 128.
    "v4": (
        RandomModel(partial(random_v4.write, config=v4.TINY), as_written, V4Oracle,
                    (1, 3, 4, 5, 21, 23, 27, 29, 127, 128, 129, 255, 258)),
        RandomModel(partial(random_v4.write, config=v4.OTHER), v4.with_widened_twin, V4Oracle,
                    (3, 51, 57, 126, 130, 258)),
    ),
}
# fmt: on


@pytest.fixture(scope="session")
def random_model(tmp_path_factory):
    """From a family and the number of a shape to that checkpoint, with a tokenizer of bytes."""

    @cache
    def written(family, shape):
        model = RANDOM_MODELS[family][shape]
        folder = model.write(tmp_path_factory.mktemp(f"{family}-{shape}-") / "model")
        add_byte_tokenizer(folder)
        edit_tokenizer_config(folder, chat_template=CHATML)
        return Written(model, *model.store(folder))

    return written
