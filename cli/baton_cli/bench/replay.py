"""Sends a trace's requests, with their timing and their shared prefixes."""

import asyncio
import hashlib
import random
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from baton_cli.bench.loads import DEFAULT_TOKENS, Load, PromptForm, TraceSummary
from baton_cli.bench.reuse import SeenBlocks, SeenTokens, packed
from baton_cli.bench.trace import Trace, TraceRequest
from baton_cli.bench.traffic import Level, Traffic, Workload, arrival_times, run_jobs
from baton_cli.client.reply import Json, Reply
from baton_cli.client.server import Refusal, Server, ServerError

# Baton's and vLLM's words, SGLang's, and llama.cpp's.
_TOO_LONG = re.compile(r"context (length|size|window)")
_LIMITS = ("max_tokens", "max_completion_tokens")


class TraceWorkload(Workload):
    def __init__(
        self, trace: Trace, path: Path, most_output_tokens: int | None, *, truncates: bool
    ) -> None:
        self._trace = trace
        summary = TraceSummary(
            file=path.name,
            digest=trace.digest(),
            requests=len(trace.requests),
            block_size=trace.block_size,
            truncates=truncates,
        )
        self.load = Load(
            name="trace",
            prefix_tokens=0,
            prompt_tokens=0,
            output_tokens=most_output_tokens or 0,
            turns=1,
            trace=summary,
        )

    async def find_form(self, server: Server, api: str | None, extra_body: Json) -> PromptForm:
        bodies = [request.body for request in self._trace.requests]
        if all(body and "messages" in body for body in bodies):
            api = "chat"
        return await PromptForm.find(server, api, extra_body, wants_token_ids=any(bodies))

    async def send(
        self, server: Server, form: PromptForm, level: Level, seed: str, advance: Callable[[], None]
    ) -> Traffic:
        return await _Replay(self._trace, self.load, server, form, seed).run(level, advance)


@dataclass(slots=True)
class _Answered:
    """What the count of reusable tokens needs of a request."""

    request: TraceRequest
    reply: Reply
    made_up_length: int
    prompt_tokens: bytes


class _Replay:
    """One pass through a trace, on one server."""

    def __init__(self, trace: Trace, load: Load, server: Server, form: PromptForm, seed: str):
        self._trace = trace
        self._most_output_tokens = load.output_tokens or None
        self._truncates = load.trace is not None and load.trace.truncates
        self._server = server
        self._form = form
        self._seed = seed
        self._alphabet = np.array(form.alphabet)
        self._session_prefix = f"bench-{secrets.token_hex(4)}"
        self._traffic = Traffic()
        self._answered: list[_Answered] = []

    async def run(self, level: Level, advance: Callable[[], None]) -> Traffic:
        requests = self._trace.requests
        turns = self._link_turns()

        async def replay(number: int) -> None:
            request = requests[number]
            previous, own = turns[number]
            if previous:
                await previous.wait()
                await asyncio.sleep(request.delay * (level.time_scale or 0))
            await self._send(number, request)
            own.set()
            advance()

        traffic = self._traffic
        traffic.seconds = await run_jobs(replay, level, self._start_times(level))
        traffic.reusable_tokens = self._count_reusable()
        return traffic

    def _link_turns(self) -> list[tuple[asyncio.Event | None, asyncio.Event]]:
        """For each request, the end of its session's previous turn, and its own end."""
        latest: dict[int | None, asyncio.Event] = {}
        turns = []
        for request in self._trace.requests:
            previous = None if request.session is None else latest.get(request.session)
            latest[request.session] = asyncio.Event()
            turns.append((previous, latest[request.session]))
        return turns

    def _start_times(self, level: Level) -> list[float] | None:
        if level.time_scale:
            return [(request.arrival or 0) * level.time_scale for request in self._trace.requests]
        if level.rate:
            return arrival_times(random.Random(self._seed), level.rate, level.conversations)
        return None

    async def _send(self, number: int, request: TraceRequest) -> None:
        traffic = self._traffic
        length = 0
        output_length = self._output_length(request)
        if request.body is not None:
            body = self._recorded_body(request.body, output_length)
        elif lengths := self._fit(request.input_length, output_length or DEFAULT_TOKENS):
            length, output_length = lengths
            body = self._made_up_body(number, request, length, output_length)
        else:
            traffic.too_long += 1
            return
        session = None if request.session is None else f"{self._session_prefix}-{request.session}"
        try:
            reply = await self._server.generate(body, session=session)
        except ServerError as error:
            if isinstance(error, Refusal) and _TOO_LONG.search(str(error)):
                traffic.too_long += 1
            else:
                traffic.add_error(error)
            return
        traffic.add_reply(reply, output_length or reply.length)
        prompt_tokens = b"" if length else packed(reply.prompt_token_ids)
        reply.prompt_token_ids = []  # every reply is kept until the end
        self._answered.append(_Answered(request, reply, length, prompt_tokens))

    def _output_length(self, request: TraceRequest) -> int | None:
        """None leaves it to the model. A reply needs a token in order to be timed."""
        length = request.output_length
        if length is None:
            return self._most_output_tokens if request.body is None else None
        return max(min(length, self._most_output_tokens or length), 1)

    def _fit(self, length: int, output_length: int) -> tuple[int, int] | None:
        """The lengths to send, unless the request is left out."""
        context = self._server.context_length
        if context is None or length + output_length <= context:
            return length, output_length
        if not self._truncates:
            return None
        self._traffic.truncated += 1
        output_length = min(output_length, max(context - length, context // 2))
        return min(length, context - output_length), output_length

    def _recorded_body(self, recorded: Json, output_length: int | None) -> Json:
        form = self._form
        body = {name: value for name, value in recorded.items() if name not in ("model", *_LIMITS)}
        body |= {"stream": True, **form.extensions}
        if output_length is None:
            body["ignore_eos"] = recorded.get("ignore_eos")
            limits = [*map(recorded.get, _LIMITS), self._most_output_tokens]
            body["max_tokens"] = min((n for n in limits if isinstance(n, int)), default=None)
        else:
            body["min_tokens"] = None
            body["max_tokens"] = output_length
        return {name: value for name, value in body.items() if value is not None} | form.extra_body

    def _made_up_body(
        self, number: int, request: TraceRequest, length: int, output_length: int
    ) -> Json:
        size = self._trace.block_size
        shared = [
            self._draw(f"block/{block}", min(size, length - start))
            for start, block in zip(range(0, length, size), request.blocks, strict=False)
        ]
        own = self._draw(f"request/{number}", length - sum(map(len, shared)))
        content = self._form.content(np.concatenate([*shared, own]).tolist())
        messages = [{"role": "user", "content": content}]
        prompt = {"messages": messages} if self._form.api == "chat" else {"prompt": content}
        return self._form.request(prompt, output_length)

    def _draw(self, name: str, count: int) -> np.ndarray:
        """The same for the same name, and a shorter draw is the start of a longer one."""
        noise = hashlib.shake_128(f"{self._seed}/{name!a}".encode()).digest(4 * count)
        choices = np.frombuffer(noise, "<u4") % len(self._alphabet)
        return np.asarray(self._alphabet[choices])

    def _count_reusable(self) -> int | None:
        """Of the answered requests. None if the server did not show a recorded prompt's tokens."""
        blocks = SeenBlocks(self._trace.block_size)
        tokens = SeenTokens()
        reusable = 0.0
        for each in sorted(self._answered, key=lambda each: each.reply.sent):
            if length := each.made_up_length:
                # A prompt of words has only about as many tokens as it was meant to.
                share = blocks.add(each.request.blocks, length) / length
                reusable += share * each.reply.prompt_tokens
            elif each.prompt_tokens:
                reusable += tokens.add(each.prompt_tokens, packed(each.reply.token_ids))
            else:
                return None
        return round(reusable)
