"""Accounts for the stored tensors that the model has no place for."""

import re
from collections.abc import Collection, Iterator

from baton_core.errors import StartupError
from baton_engine.weights.files import WeightFiles
from baton_engine.weights.schemes.base import TEXT_MODEL

# A part of the decoder, or a low-rank update to one.
_IN_DECODER = re.compile(
    r"^(model\.layers\.|lm_head\.|model\.[^.]*(norm|bias|scale|embed))|\blora_"
)
# Rotations are computed from config.json, and Transformer Engine's state is for training.
_DERIVED = re.compile(r"\brotary_emb\.(inv_freq|cos_cached|sin_cached)$|\._extra_state$")
_DRAFT_LAYER = re.compile(r"(model\.layers\.\d+\.)eh_proj\.\w+")
# DeepSeek-V4's layers have this name. Beside other models, it marks a second copy of the weights.
_BARE_LAYERS = "layers."
_LISTED = 8


def check_unread(files: WeightFiles, used: set[str], unneeded: Collection[str] = ()) -> list[str]:
    """Raises `StartupError` if an answer might depend on one. Returns warnings about the rest.

    `unneeded` are the last parts of names that the weight format has and Baton does without.
    """
    spare = tuple(_spare_prefixes(files, used))
    unread = [name for name in files if name not in used and not name.startswith(spare)]
    unread = [name for name in unread if name.rpartition(".")[2] not in unneeded]
    decisive = list(filter(_changes_answers, unread))
    if any(name.startswith(_BARE_LAYERS) for name in used):
        decisive += [name for name in unread if name.startswith(_BARE_LAYERS)]
    if decisive:
        raise StartupError(
            f"the weights in {files.folder} hold {_some(decisive)}, which the model of config.json "
            "has no place for, and which would change its answers; correct config.json, or remove "
            "what is left over"
        )
    warnings = [f"these stored tensors are not used: {_some(unread)}"] if unread else []
    if files.unread_files:
        warnings.append(f"these weight files are not read: {_some(files.unread_files)}")
    return warnings


def _spare_prefixes(files: WeightFiles, used: set[str]) -> Iterator[str]:
    """An MTP layer is read only for speculation, and then without its copies of the tables."""
    for found in filter(None, map(_DRAFT_LAYER.fullmatch, files)):
        layer = found[1]
        if f"{layer}input_layernorm.weight" in used:
            yield f"{layer}embed_tokens."
            yield f"{layer}shared_head.head."
        else:
            yield layer


def _changes_answers(name: str) -> bool:
    name = name.removeprefix(f"{TEXT_MODEL}.")
    return bool(_IN_DECODER.search(name)) and not _DERIVED.search(name)


def _some(names: list[str]) -> str:
    """One of each kind, since every layer repeats them."""
    kinds = list({re.sub(r"\d+", "", name): name for name in reversed(names)}.values())
    listed = sorted(kinds)[:_LISTED]
    more = len(names) - len(listed)
    return ", ".join(listed) + (f" and {more} more" if more else "")
