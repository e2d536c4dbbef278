"""Writes a reply as a response object or as its stream of events, and stores it."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from itertools import count

from msgspec.structs import replace

from baton_gateway import jsontext
from baton_gateway.dialects.base import Frames, Json, Stream
from baton_gateway.dialects.responses.items import Item, Status, item_id
from baton_gateway.dialects.responses.store import History, ResponseStore
from baton_gateway.dialects.responses.stored import StoredResponse
from baton_gateway.dialects.responses.tools import Callee
from baton_gateway.dialects.writers import BlockWriter
from baton_gateway.errors import Failure
from baton_gateway.events import ContentBlock, Usage
from baton_gateway.gateway import Gateway
from baton_gateway.planning import RequestPlan
from baton_gateway.request_context import RequestContext
from baton_gateway.store.records import StoreError

log = logging.getLogger(__name__)


class ResponseWriter(BlockWriter):
    def __init__(
        self,
        gateway: Gateway,
        plan: RequestPlan,
        options: Json,
        callees: Sequence[Callee],
        store: ResponseStore,
        history: History,
    ) -> None:
        super().__init__(gateway, plan)
        self._callees = {callee.tool.name: callee for callee in callees}
        self._store = store
        self._history = history
        self._id = store.new_id(history, plan.id)
        self._sequence = count()
        self._reasoning_event = "reasoning_text"
        self._fields = {
            "object": "response",
            "created_at": int(time.time()),
            "completed_at": None,
            "model": plan.model_name,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **options,
        }

    @property
    def response_id(self) -> str:
        return self._id

    async def respond(self, context: RequestContext, *, stream: bool) -> Json | Stream:
        answer = await super().respond(context, stream=stream)
        if not isinstance(answer, Stream):
            return answer
        terminator = answer.terminator
        # Open Responses differs from OpenAI in these two, and OpenAI's clients do not follow it.
        if "openresponses-version" in context.headers:
            self._reasoning_event = "reasoning"
            terminator = b"data: [DONE]\n\n"
        return Stream(self._saving_if_interrupted(answer.frames), answer.failure, terminator)

    async def _saving_if_interrupted(
        self, frames: AsyncGenerator[Frames]
    ) -> AsyncGenerator[Frames]:
        """A client may refer to the items that it has seen, in every later turn."""
        try:
            async with aclosing(frames):
                async for batch in frames:
                    yield batch
        finally:
            if self.reply.blocks and self._fields["status"] == "in_progress":
                self._fail("The reply was interrupted.")
                await self._save()

    async def conclude(self, context: RequestContext) -> None:
        self._fields["usage"] = _describe_usage(self.reply.usage)
        if self._is_cut_off:
            self._fields["status"] = "incomplete"
            self._fields["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            self._fields["status"] = "completed"
            self._fields["completed_at"] = int(time.time())
        await asyncio.shield(self._save())

    def whole(self) -> Json:
        return self._response().json()

    def opening(self) -> Frames:
        return [self._event(kind, response=self.whole()) for kind in ("created", "in_progress")]

    def open_block(self, index: int, block: ContentBlock) -> Frames:
        empty = ContentBlock(block.kind, block.call_id, block.name)
        item = replace(self._item(index, empty), status="in_progress").json()
        parts = item.get("content")
        added = item | {"content": []} if parts else item
        yield self._event("output_item.added", output_index=index, item=added)
        if parts:
            yield self._part_event("content_part.added", index, part=parts[0])

    def grow_block(self, index: int, block: ContentBlock, text: str) -> Frames:
        if block.kind == "text":
            yield self._part_event("output_text.delta", index, delta=text, logprobs=[])
        elif block.kind == "reasoning":
            yield self._part_event(f"{self._reasoning_event}.delta", index, delta=text)
        elif not self._is_custom(block):  # a custom tool's input is known once its JSON is whole
            yield self._item_event("function_call_arguments.delta", index, delta=text)

    def close_block(self, index: int, block: ContentBlock) -> Frames:
        if not block.whole and self._is_cut_off:
            return  # clients run a call as soon as its item is done
        item = self._item(index, block)
        described = item.json()
        text = item.text
        match item.type:
            case "message":
                yield self._part_event("output_text.done", index, text=text, logprobs=[])
            case "reasoning":
                yield self._part_event(f"{self._reasoning_event}.done", index, text=text)
            case "custom_tool_call":
                yield self._item_event("custom_tool_call_input.delta", index, delta=text)
                yield self._item_event("custom_tool_call_input.done", index, input=text)
            case _:
                done = {"name": item.name, "arguments": text}
                yield self._item_event("function_call_arguments.done", index, **done)
        if block.kind != "call":
            yield self._part_event("content_part.done", index, part=described["content"][0])
        yield self._event("output_item.done", output_index=index, item=described)

    def closing(self) -> Frames:
        return [self._event(self._fields["status"], response=self.whole())]

    def failure(self, failure: Failure) -> Frames:
        self._fail(failure.message)
        return self.closing()

    @property
    def _is_cut_off(self) -> bool:
        return self.reply.finish is None or self.reply.finish.cause == "length"

    def _fail(self, message: str) -> None:
        self._fields["status"] = "failed"
        self._fields["error"] = {"code": "server_error", "message": message}

    async def _save(self) -> None:
        if not self._fields["store"]:
            return
        try:
            await self._store.save(self._history, self._response())
        except StoreError as error:
            log.warning("A response was not stored: %s", error)
            self._fields["store"] = False

    def _response(self) -> StoredResponse:
        blocks = enumerate(self.reply.blocks)
        output = [self._item(index, block) for index, block in blocks if block.whole]
        return StoredResponse(self._id, self._fields, self._history.items, output)

    def _item(self, index: int, block: ContentBlock) -> Item:
        identity = item_id(self._id, index)
        status = self._status(index, block)
        if block.kind == "text":
            return Item("message", block.text, identity, status)
        if block.kind == "reasoning":
            return Item("reasoning", block.text, identity, status)
        call = Item("function_call", block.text, identity, status, call_id=block.call_id)
        if (callee := self._callees.get(block.name)) is None:
            return replace(call, name=block.name)
        call = replace(call, name=callee.name, namespace=callee.namespace)
        if callee.is_custom:
            return replace(call, type="custom_tool_call", text=_custom_input(block.text))
        return call

    def _status(self, index: int, block: ContentBlock) -> Status:
        if block.kind == "call":
            return "completed" if block.whole else "incomplete"
        is_last = index == len(self.reply.blocks) - 1
        return "incomplete" if is_last and self._is_cut_off else "completed"

    def _is_custom(self, block: ContentBlock) -> bool:
        return block.name in self._callees and self._callees[block.name].is_custom

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._sequence), **fields}

    def _item_event(self, kind: str, index: int, **fields: object) -> Json:
        return self._event(kind, item_id=item_id(self._id, index), output_index=index, **fields)

    def _part_event(self, kind: str, index: int, **fields: object) -> Json:
        return self._item_event(kind, index, content_index=0, **fields)


def _describe_usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.output_tokens,
    }


def _custom_input(arguments: str) -> str:
    """The call's one string, whatever the model named it."""
    match list((jsontext.load_object(arguments) or {}).values()):
        case [str(text)]:
            return text
    return arguments
