"""Accounts for the stored tensors that the model has no place for."""

import re

from baton_core.errors import StartupError
from baton_engine.weights.files import WeightFiles

# A part of the decoder, or a low-rank update to one.
_CHANGES_ANSWERS = re.compile(
    r"^(model\.layers\.|lm_head\.|model\.[^.]*(norm|bias|scale|embed))|\blora_"
)
# Rotations are computed from config.json, and Transformer Engine's state is for training.
_DERIVED = re.compile(r"\brotary_emb\.(inv_freq|cos_cached|sin_cached)$|\._extra_state$")
_DRAFT_MARK = "eh_proj.weight"  # only an MTP layer has it
_LISTED = 8


def check_unread(files: WeightFiles, used: set[str]) -> list[str]:
    """Raises `StartupError` if an answer might depend on one. Returns warnings about the rest."""
    drafts = [name.removesuffix(_DRAFT_MARK) for name in files if name.endswith(_DRAFT_MARK)]
    # An MTP layer is read only for speculation, and even then not its copies of the model's tables.
    spare = tuple(
        f"{layer}{part}"
        for layer in drafts
        for part in (
            ("embed_tokens.", "shared_head.head.") if layer + _DRAFT_MARK in used else [""]
        )
    )
    unread = [name for name in files if name not in used and not name.startswith(spare)]
    if decisive := [n for n in unread if _CHANGES_ANSWERS.search(n) and not _DERIVED.search(n)]:
        raise StartupError(
            f"the weights in {files.folder} hold {_some(decisive)}, which the model of config.json "
            "has no place for, and which would change its answers; correct config.json, or remove "
            "what is left over"
        )
    warnings = [f"these stored tensors are not used: {_some(unread)}"] if unread else []
    if files.unread_files:
        warnings.append(f"these weight files are not read: {_some(files.unread_files)}")
    return warnings


def _some(names: list[str]) -> str:
    """One of each kind, since every layer repeats them."""
    kinds = list({re.sub(r"\d+", "", name): name for name in reversed(names)}.values())
    listed = sorted(kinds)[:_LISTED]
    more = len(names) - len(listed)
    return ", ".join(listed) + (f" and {more} more" if more else "")
