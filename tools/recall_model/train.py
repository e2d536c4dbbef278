"""Runs one stage of the curriculum."""

import logging
import random
import statistics
import time
from collections import defaultdict

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor

from .attention import Mode
from .batches import UNSCORED, Batch, collate
from .model import RecallModel, every_row, take
from .muon import Muon
from .stages import Stage

log = logging.getLogger(__name__)

_WARM_UP_STEPS = 20
_LOG_EVERY = 50
_ADAM_RATE = 0.5  # As a share of Muon's.


def run_stage(model: RecallModel, tokenizer: Tokenizer, stage: Stage, seed: int) -> None:
    """Each stage seeds itself and starts its optimisers afresh, so resuming changes nothing."""
    rng = random.Random(f"{seed}/{stage.name}")
    torch.manual_seed(rng.getrandbits(63))
    matrices, others = _unfreeze(model, stage)
    muon = Muon(matrices)
    adam = torch.optim.Adam(others, betas=(0.9, 0.98))
    recent: defaultdict[str, list[float]] = defaultdict(list)
    started = time.process_time()

    for step in range(1, stage.steps + 1):
        losses = _losses(model, collate(tokenizer, stage.draw_passages(step, rng)), stage)
        model.zero_grad()
        torch.autograd.backward(list(losses.values()))
        learning_rate = stage.learning_rate * _schedule(step, stage.steps)
        muon.step(learning_rate)
        adam.param_groups[0]["lr"] = learning_rate * _ADAM_RATE
        adam.step()

        for name, loss in losses.items():
            recent[name].append(loss.item())
        if step % _LOG_EVERY == 0:
            means = ", ".join(f"{name} {statistics.fmean(v):.5f}" for name, v in recent.items())
            spent = time.process_time() - started
            log.info("%s %d/%d: %s (%.0f CPU s)", stage.name, step, stage.steps, means, spent)
            recent.clear()


def _unfreeze(model: RecallModel, stage: Stage) -> tuple[list[Tensor], list[Tensor]]:
    """The stage's parameters: hidden matrices for Muon, and the rest for Adam."""
    matrices: list[Tensor] = []
    others: list[Tensor] = []
    for name, parameter in model.named_parameters():
        in_draft = name.startswith("draft.")
        trained = {
            "target": not in_draft,
            "indexers": not in_draft and ".indexer." in name,
            "draft": in_draft,
        }[stage.trains]
        parameter.requires_grad_(trained)
        if trained:
            hidden = parameter.ndim == 2 and not name.startswith(("embed_tokens", "lm_head"))
            (matrices if hidden else others).append(parameter)
    return matrices, others


def _schedule(step: int, steps: int) -> float:
    """Warm up, hold, then fall to zero over the second half."""
    return min(step / _WARM_UP_STEPS, 1, 2 * (steps - step + 1) / steps)


def _losses(model: RecallModel, batch: Batch, stage: Stage) -> dict[str, Tensor]:
    indexer_losses: list[Tensor] = []
    fits_indexers = stage.sparse or stage.trains == "indexers"
    mode = Mode(sparse=stage.sparse, indexer_losses=indexer_losses if fits_indexers else None)
    losses = {}
    if stage.trains == "draft":
        losses["draft"] = _draft_loss(model, batch, mode)
    else:
        logits = model(batch.tokens, batch.rows, mode)
        if stage.trains == "target":
            losses["tokens"] = _cross_entropy(logits, take(batch.targets, batch.rows))
    if stage.hinted:
        losses["hint"] = _hint_loss(model, batch, mode)
    if fits_indexers:
        losses["indexer"] = torch.stack(indexer_losses).mean()
    return losses


def _hint_loss(model: RecallModel, batch: Batch, mode: Mode) -> Tensor:
    """Ask the first layer to carry each drill's key forward to its "=" and its value.

    That is half of the lookup circuit. Neither half pays without the other, so without the hint
    the model settles for guessing among the table's values.
    """
    rows = torch.cat([batch.rows, batch.rows + 1], dim=1)
    logits = model.lm_head(model.states(batch.tokens, rows, mode, depth=1))
    return _cross_entropy(logits, take(batch.tokens, batch.rows - 1).repeat(1, 2))


def _draft_loss(model: RecallModel, batch: Batch, mode: Mode) -> Tensor:
    states = model.states(batch.tokens, every_row(batch.tokens), Mode())
    step_losses = [
        _cross_entropy(logits, take(batch.targets, batch.rows + step + 1))
        for step, logits in enumerate(model.draft_logits(batch.tokens, states, batch.rows, mode))
    ]
    return torch.stack(step_losses).mean()


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=UNSCORED)
