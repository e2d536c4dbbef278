"""transformers as the baseline. These commands need it, and torch, for nothing else."""

import asyncio
from contextlib import suppress
from typing import Any

import torch
import transformers

from baton_cli.client.reply import Position
from baton_cli.verify.checks.computing import needs_the_indexer
from baton_cli.verify.checks.prompts import compare_prompts, rendered
from baton_cli.verify.conversations import CONVERSATIONS, TOOL
from baton_cli.verify.findings import Finding, Unchecked
from baton_cli.verify.mistakes import mistakes
from baton_cli.verify.probe import Probe
from baton_cli.verify.traces import TOP_LOGPROBS, Gap, prompt_gap
from baton_cli.verify.trials import run_lengths
from baton_core.checkpoint import locate, read_json
from baton_core.errors import StartupError

_Scored = tuple[list[int], list[Position]]  # tokens, and the server's scores of all but the first


class Reference:
    def __init__(self, name: str) -> None:
        if "quantization_config" in read_json(locate(name, weights=False) / "config.json"):
            # It takes a block's size from the grid of scales, which is wrong for a partial block.
            raise StartupError(f"transformers may misread {name}; give an unquantised copy")
        self._folder = locate(name, weights=True)
        transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        try:
            self._model: Any = transformers.AutoModelForCausalLM.from_pretrained(
                self._folder, dtype=torch.float32, use_safetensors=True, trust_remote_code=False
            )
        except Exception as error:  # it raises many kinds
            raise StartupError(f"transformers cannot load {name}: {error}") from None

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
        scored: dict[int, _Scored] = {}

        async def trial(length: int) -> Gap:
            trace = await probe.trace(await probe.prompt(length), echo=True)
            tokens = trace.prompt + trace.tokens
            if max(tokens) >= self._model.config.vocab_size:
                return Gap(problem="the reference has a smaller vocabulary")
            answer = tokens, (trace.read + trace.written)[1:]
            scored.setdefault(length, answer)
            return await asyncio.to_thread(self._gap, answer)

        results = await run_lengths(probe, trial, probe.tolerances.beside("float32"))
        part = "the indexer" if needs_the_indexer(results, probe) else "the model's weights or code"
        if failures := [scored[length] for length in results.failed if length in scored]:
            mistake = await asyncio.to_thread(self._known_mistake, failures, results.tolerance)
            part = mistake or part
        return results.finding("its scores and transformers'", part)

    def _gap(self, answer: _Scored) -> Gap:
        tokens, served = answer
        with torch.no_grad():
            table = self._model(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
        positions = []
        for token, row in zip(tokens[1:], table, strict=True):
            listed = [*row.topk(TOP_LOGPROBS).indices.tolist(), token]
            positions.append(Position(str(token), {str(each): float(row[each]) for each in listed}))
        return prompt_gap(served, positions)

    def _known_mistake(self, failures: list[_Scored], tolerance: float) -> str | None:
        """The one that, made on purpose here, gives the server's scores."""
        for description, mistake in mistakes(self._model, max(len(each) for each, _ in failures)):
            with mistake:
                if all(self._gap(answer).size <= tolerance for answer in failures):
                    return description
        return None
