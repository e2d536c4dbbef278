"""transformers as the baseline. These commands need it, and torch, for nothing else."""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict

import torch
import transformers
from torch import Tensor

from baton_cli.client.reply import Position
from baton_cli.verify.checks.computing import needs_the_indexer
from baton_cli.verify.checks.prompts import compare_prompts, rendered
from baton_cli.verify.conversations import CONVERSATIONS, TOOL
from baton_cli.verify.divergence import divergence
from baton_cli.verify.findings import Finding, Unchecked
from baton_cli.verify.mistakes import mistakes
from baton_cli.verify.passages import PASSAGES
from baton_cli.verify.probe import NEW_TOKENS, Probe
from baton_cli.verify.reference_model import load_reference, may_be_misread
from baton_cli.verify.tolerances import most_kl
from baton_cli.verify.traces import TOP_LOGPROBS, Gap, prompt_gap
from baton_cli.verify.trials import run_lengths
from baton_core.checkpoint import locate
from baton_core.errors import StartupError
from baton_core.generation import MAX_LOGPROBS

_Scored = tuple[list[int], list[Position]]  # tokens, and the server's scores of all but the first
# Alternatives are keyed by their text otherwise, and two tokens may have the same.
_BY_ID = {"return_tokens_as_token_ids": True}
_FOR_KL = {"logprobs": MAX_LOGPROBS, **_BY_ID}
_SHARED_FAULT = "the model's weights or code"


class Reference:
    def __init__(self, name: str) -> None:
        if may_be_misread(name):
            raise StartupError(f"transformers may misread {name}; give its unquantised original")
        self._folder = locate(name, weights=True)
        transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        try:
            self._model = load_reference(self._folder)
        except Exception as error:  # it raises many kinds
            raise StartupError(f"transformers cannot load {name}: {error}") from None
        self._vocab_size: int = self._model.config.get_text_config().vocab_size

    async def check_prompts(self, probe: Probe) -> Finding:
        """Not a tool loop, since Baton writes in the calls that some templates pass over."""
        expected = {}
        for name in ("a chat", "thinking", "tools"):
            request = CONVERSATIONS[name]
            with suppress(Exception):  # no tokenizer, no template, or one that refuses
                tokenizer = transformers.AutoTokenizer.from_pretrained(
                    self._folder, trust_remote_code=False
                )
                expected[name] = str(
                    tokenizer.apply_chat_template(
                        request["messages"],
                        request.get("tools"),
                        add_generation_prompt=True,
                        tokenize=False,
                        **request["chat_template_kwargs"],
                    )
                )
        if TOOL["function"]["description"] not in expected.get("tools", ""):
            expected.pop("tools", None)  # the template ignores them, so Baton describes them
        if not expected:
            raise Unchecked("the reference has no chat template")
        return compare_prompts(await rendered(probe), expected, "transformers")

    async def check_scores(self, probe: Probe) -> Finding:
        """A quantised server differs by design, so it is judged by KL unless a gap was given.

        A model that is published in block FP8 has no other weights, so its reference is a widened
        copy of them, which it has to match.
        """
        quantization = probe.deployment.quantization
        by_kl = quantization not in ("", "fp8") and probe.tolerances.given is None
        measure = self._kl if by_kl else self._gap
        tolerance = most_kl(quantization) if by_kl else probe.tolerances.beside("float32")
        fields = _FOR_KL if by_kl else _BY_ID
        scored: dict[int, _Scored] = {}

        async def trial(length: int) -> Gap:
            trace = await probe.trace(await probe.prompt(length), NEW_TOKENS, fields, echo=True)
            tokens = trace.prompt + trace.tokens
            if max(tokens) >= self._vocab_size:
                return Gap(problem="the reference has a smaller vocabulary")
            answer = tokens, (trace.read + trace.written)[1:]
            scored.setdefault(length, answer)
            return await asyncio.to_thread(measure, answer)

        results = await run_lengths(probe, trial, tolerance)
        part = "the indexer" if needs_the_indexer(results, probe) else _SHARED_FAULT
        if failures := [scored[length] for length in results.failed if length in scored]:
            mistake = await asyncio.to_thread(self._known_mistake, failures, measure, tolerance)
            part = mistake or part
        return results.finding("its scores and transformers'", part, "KL" if by_kl else "gap")

    async def check_divergence(self, probe: Probe) -> Finding:
        """What quantisation and rounding cost, on ordinary text."""
        tables = []
        served = []
        for passage in PASSAGES:
            tokens = (await probe.tokenize(prompt=passage))[: probe.longest]
            if not tokens:
                raise Unchecked("the server has no /tokenize")
            if max(tokens) >= self._vocab_size:
                raise Unchecked("the reference has a smaller vocabulary")
            served += (await probe.trace(tokens, 1, _FOR_KL, echo=True)).read[1:]
            tables.append(await asyncio.to_thread(self._logprobs, tokens))
        found = divergence(torch.cat(tables), served)
        limit = most_kl(probe.deployment.quantization)
        is_sound = found.mean_kl <= limit
        return Finding(
            status="ok" if is_sound else "fail",
            detail=(
                f"mean KL from transformers {found.mean_kl:.2g}, where {limit:.2g} is allowed; "
                f"the same top token at {found.same_top_token:.1%} of {found.positions} positions"
            ),
            part=None if is_sound else _SHARED_FAULT,
            tolerance=limit,
            figures={name: each for name, each in asdict(found).items() if math.isfinite(each)},
        )

    @torch.no_grad()
    def _logprobs(self, tokens: list[int]) -> Tensor:
        """[tokens − 1, vocabulary], for each token but the first."""
        logits: Tensor = self._model(torch.tensor([tokens])).logits
        return logits[0, :-1].log_softmax(-1)

    def _kl(self, answer: _Scored) -> Gap:
        tokens, served = answer
        return Gap([divergence(self._logprobs(tokens), served).mean_kl])

    def _gap(self, answer: _Scored) -> Gap:
        tokens, served = answer
        positions = []
        for token, row in zip(tokens[1:], self._logprobs(tokens), strict=True):
            listed = [*row.topk(TOP_LOGPROBS).indices.tolist(), token]
            positions.append(Position(str(token), {str(each): float(row[each]) for each in listed}))
        return prompt_gap(served, positions)

    def _known_mistake(
        self, failures: list[_Scored], measure: Callable[[_Scored], Gap], tolerance: float
    ) -> str | None:
        """The one that, made on purpose here, gives the server's scores."""
        for description, mistake in mistakes(self._model, max(len(each) for each, _ in failures)):
            with mistake:
                if all(measure(answer).size <= tolerance for answer in failures):
                    return description
        return None
