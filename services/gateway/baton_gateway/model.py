"""What the gateway knows of the model that it serves: how to write to it and how to read it."""

import logging
import random
from dataclasses import dataclass

from baton_core import checkpoint
from baton_core.checkpoint.tokenizer import TokenizerFiles
from baton_core.errors import RequestError, StartupError
from baton_core.settings import Settings
from baton_gateway import families
from baton_gateway.calls.base import CallFormat
from baton_gateway.constraints import build_grammar, constraining_field, open_block_grammar
from baton_gateway.events import Reply
from baton_gateway.generation_config import GenerationConfig
from baton_gateway.output.parser import Parser, Syntax
from baton_gateway.prompts import PromptFormat, history
from baton_gateway.prompts.template import NamedTemplates
from baton_gateway.prompts.template_files import Templates, own_templates, read_templates
from baton_gateway.reasoning import ReasoningFormat
from baton_gateway.request import Call, Conversation, Tool
from baton_gateway.tokenizer import Tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Chat:
    """A conversation made ready for the model."""

    prompt: str  # with the caller's text quoted
    conversation: Conversation
    syntax: Syntax


class Model:
    def __init__(self, settings: Settings) -> None:
        folder = checkpoint.locate(settings.model_path, weights=False)
        config = checkpoint.read_served_config(folder)
        if not isinstance(config.get("vocab_size"), int):
            raise StartupError(f"{folder / 'config.json'} needs a whole number as vocab_size")
        self.name = settings.model_name
        self.vocab_size: int = config["vocab_size"]
        files = TokenizerFiles(folder)
        family = families.family_of(config)
        self.tokenizer = Tokenizer(files, family.control_tokens)
        self.eos_tokens = checkpoint.eos_tokens(folder, files)
        self._generation = GenerationConfig(folder, self.vocab_size)
        self.sampling_defaults = self._generation.sampling
        self.seeds = random.Random(settings.random_seed)  # for requests that give none
        self.part_separator = family.part_separator

        has_control_tokens = self.tokenizer.control_tokens.keys() >= family.control_tokens
        encoder = family.encoder if has_control_tokens else None
        override = read_templates(settings.chat_template) if settings.chat_template else None
        try:
            own = None if encoder else own_templates(folder, files.config)
        except StartupError:
            if not override:
                raise
            own = None
        self._templates = override or own
        self.template = self._templates.default if self._templates else None
        self.call_format = (
            _call_format_named(settings.tool_call_parser)
            or _taught_by(own)
            or family.call_format
            or _taught_by(override)
        )
        self._unread_format = self._templates and families.unread_format_in(
            self._templates.tool_use
        )
        self.reasoning = (
            _reasoning_format_named(settings.reasoning_parser)
            or family.reasoning
            or _reasoning_in(own)
            or _reasoning_in(override)
        )
        self._format: PromptFormat | None = encoder
        if self._templates:
            self._format = NamedTemplates(self._templates, files.named_tokens, self.call_format)

    def warn_of_mismatch(self) -> None:
        """Of what would otherwise go wrong quietly, such as calls that come back as text."""
        taught = _taught_by(self._templates)
        parser = self.call_format
        if parser and taught and not _reads(parser, taught):
            log.warning(
                "The chat template teaches %s calls, which the %s parser does not read. "
                "Change the template, or pass --tool-call-parser %s.",
                *(taught.name, parser.name, taught.name),
            )
        if self._unread_format:
            log.warning("The chat template teaches %s. Baton cannot read it.", self._unread_format)
        if keys := self._generation.not_applied:
            log.warning("Baton does not apply generation_config.json's %s.", ", ".join(keys))

    def render(self, conversation: Conversation) -> Chat:
        if self._format is None:
            raise RequestError(
                f"{self.name} has no chat template. Use /v1/completions, or start the server "
                "with --chat-template.",
                "messages",
            )
        conversation = history.normalize(conversation)
        if conversation.tools:
            self._check_call_format()
        quoted = history.map_strings(conversation, self.tokenizer.quote)
        prompt = self._format.render(quoted)
        syntax = Syntax(
            self.call_format,
            conversation.tools,
            reasoning=self.reasoning,
            starts_thinking=self._ends_in_reasoning(prompt, quoted),
            starts_calling=self._ends_in_calls(prompt, conversation),
            constrained=constraining_field(conversation) is not None,
        )
        return Chat(prompt, conversation, syntax)

    def grammar(self, chat: Chat) -> str | None:
        if not chat.syntax.constrained:
            return None
        if self.call_format and chat.syntax.starts_calling:
            tokens = self.tokenizer.grammar_tokens
            return open_block_grammar(chat.conversation, self.call_format, tokens)
        return build_grammar(
            chat.conversation,
            self.call_format,
            self.tokenizer.grammar_tokens,
            self.reasoning,
            starts_thinking=chat.syntax.starts_thinking,
            may_start_thinking=self._may_start_reasoning(chat),
        )

    def opens_reasoning(self, prompt: str) -> bool:
        return self.reasoning is not None and prompt.rstrip().endswith(self.reasoning.start)

    def _check_call_format(self) -> None:
        if self._unread_format:
            raise RequestError(
                f"{self.name} writes tool calls in {self._unread_format}, which Baton cannot "
                "read. Send no tools, or start the server with another --chat-template.",
                "tools",
            )
        if self.call_format is None:
            raise RequestError(
                f"{self.name} has no known format for tool calls. Send no tools, or start the "
                "server with --chat-template and --tool-call-parser.",
                "tools",
            )

    def _ends_in_calls(self, prompt: str, conversation: Conversation) -> bool:
        if self.call_format is None or conversation.tool_choice.mode != "required":
            return False
        return conversation.ending == "reply" and prompt.endswith(self.call_format.opening)

    def _ends_in_reasoning(self, prompt: str, conversation: Conversation) -> bool:
        begun = conversation.messages[-1].reasoning if conversation.ending == "continue" else ""
        return self.opens_reasoning(prompt.removesuffix(begun))

    def _may_start_reasoning(self, chat: Chat) -> bool:
        """Only a model with a token for it opens a block that its prompt did not close."""
        if self.reasoning is None or self.reasoning.start not in self.tokenizer.control_tokens:
            return False
        is_closed = chat.prompt.rstrip().endswith(self.reasoning.end)
        return not is_closed and chat.conversation.ending != "continue"


def _call_format_named(name: str | None) -> CallFormat | None:
    if name is None:
        return None
    if call_format := families.call_format_named(name):
        return call_format
    choices = ", ".join(families.call_formats())
    raise StartupError(f"--tool-call-parser {name}: choose from {choices}")


def _reads(parser: CallFormat, written: CallFormat) -> bool:
    """Found by trying, since formats share tags and some parsers read their relatives' calls."""
    tool = Tool({"name": "f"})
    reader = Parser(Syntax(parser, [tool]))
    events = reader.feed(written.write([Call("", tool.name, {"a": 1})]))
    return bool(Reply([*events, *reader.finish(truncated=False)]).calls)


def _reasoning_format_named(name: str | None) -> ReasoningFormat | None:
    if name is None:
        return None
    if name not in families.REASONING_FORMATS:
        choices = ", ".join(families.REASONING_FORMATS)
        raise StartupError(f"--reasoning-parser {name}: choose from {choices}")
    return families.REASONING_FORMATS[name]


def _taught_by(templates: Templates | None) -> CallFormat | None:
    return families.taught_by(templates.tool_use) if templates else None


def _reasoning_in(templates: Templates | None) -> ReasoningFormat | None:
    source = templates.default + templates.tool_use if templates else ""
    formats = families.REASONING_FORMATS.values()
    return next((each for each in formats if each.end in source), None)
