"""How many bits each matrix gets. docs/quantization.md has the measurements behind the choices."""

import re
from typing import NamedTuple

from baton_core.settings import Quantization
from baton_kernels.grouped import Code


class Recipe(NamedTuple):
    code: Code
    group: int


_INT4 = Recipe("int4", 32)
_INT8 = Recipe("int8", 32)
# The first pattern that a matrix's name matches decides. None leaves the matrix as it is.
# Routers are small, and an error in one swaps a whole expert or key.
_ROUTERS = r"\.(mlp\.gate|ffn\.gate|router|weights_proj)\b"
# What makes the KV cache is small too, and its errors reach every later token.
_KEYS_AND_VALUES = r"\.(k_proj|v_proj|q_a_proj|kv_a_proj_with_mqa|kv_b_proj|wk|wq_a|wkv|wgate)\b"
_RECIPES: dict[Quantization, list[tuple[str, Recipe | None]]] = {
    "int8": [(_ROUTERS, None), ("", _INT8)],
    "int4": [(_ROUTERS, None), (_KEYS_AND_VALUES, _INT8), ("", _INT4)],
}


def recipe_for(quantization: Quantization, name: str) -> Recipe | None:
    return next(recipe for pattern, recipe in _RECIPES[quantization] if re.search(pattern, name))
