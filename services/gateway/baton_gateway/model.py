"""What the gateway knows of the model that it serves: how to write to it and how to read it."""

import logging
from dataclasses import dataclass
from typing import Any

from baton_core import checkpoint
from baton_core.checkpoint.tokenizer import TokenizerFiles
from baton_core.errors import RequestError, StartupError
from baton_core.settings import Settings
from baton_gateway import calls
from baton_gateway.calls.base import CallFormat
from baton_gateway.constraints import build_grammar, constraining_field
from baton_gateway.generation_config import GenerationConfig
from baton_gateway.output.parser import END_THINK, THINK, Syntax
from baton_gateway.prompts import PromptFormat, deepseek_v32, history
from baton_gateway.prompts.template import NamedTemplates
from baton_gateway.prompts.template_files import Templates, own_templates, read_templates
from baton_gateway.request import Conversation
from baton_gateway.tokenizer import Tokenizer

log = logging.getLogger(__name__)

# SGLang's names. They all mean think tags here, since the prompt shows whether a block is open.
REASONING_PARSERS = ("deepseek-v3", "deepseek-r1", "qwen3")
_CALL_FORMAT_ALIASES = {"qwen": "hermes", "qwen25": "hermes"}


@dataclass(frozen=True, slots=True)
class Chat:
    """A conversation made ready for the model."""

    prompt: str  # with the caller's text quoted
    conversation: Conversation
    syntax: Syntax


class Model:
    def __init__(self, settings: Settings) -> None:
        folder = checkpoint.locate(settings.model_path, weights=False)
        config = checkpoint.read_json(folder / "config.json")
        if not isinstance(config.get("vocab_size"), int):
            raise StartupError(f"{folder / 'config.json'} needs a whole number as vocab_size")
        self.name = settings.model_name
        self.vocab_size: int = config["vocab_size"]
        files = TokenizerFiles(folder)
        self.tokenizer = Tokenizer(files)
        self.eos_tokens = checkpoint.eos_tokens(folder, files)
        self._generation = GenerationConfig(folder, self.vocab_size)
        self.sampling_defaults = self._generation.sampling

        is_v32 = _is_v32(config)
        has_encoder = is_v32 and self.tokenizer.control_tokens.keys() >= deepseek_v32.CONTROL_TOKENS
        override = read_templates(settings.chat_template) if settings.chat_template else None
        try:
            own = None if has_encoder else own_templates(folder, files.config)
        except StartupError:
            if not override:
                raise
            own = None
        self._templates = override or own
        self.template = self._templates.default if self._templates else None
        self.call_format = (
            call_format_named(settings.tool_call_parser)
            or _taught_by(own)
            or (calls.FORMATS["deepseekv32"] if is_v32 else _taught_by(override))
        )
        self.reasons = (
            _reasons(settings.reasoning_parser)
            or is_v32
            or any(END_THINK in each.default + each.tool_use for each in (own, override) if each)
        )
        self._format: PromptFormat | None = deepseek_v32.DeepSeekV32() if has_encoder else None
        if self._templates:
            self._format = NamedTemplates(self._templates, files.named_tokens, self.call_format)

    def warn_of_mismatch(self) -> None:
        """Of what would otherwise go wrong quietly, such as calls that come back as text."""
        taught = _taught_by(self._templates)
        if taught and self.call_format and taught.openers[0] not in self.call_format.openers:
            log.warning(
                "The chat template teaches %s calls, which the %s parser does not read. "
                "Change the template, or pass --tool-call-parser %s.",
                *(taught.name, self.call_format.name, taught.name),
            )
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
        if conversation.tools and self.call_format is None:
            raise RequestError(
                f"{self.name} has no known format for tool calls. Send no tools, or start the "
                "server with --chat-template and --tool-call-parser.",
                "tools",
            )
        quoted = history.map_strings(conversation, self.tokenizer.quote)
        prompt = self._format.render(quoted)
        syntax = Syntax(
            self.call_format,
            conversation.tools,
            may_think=self.reasons,
            starts_thinking=self.reasons and _ends_in_reasoning(prompt, quoted),
            constrained=constraining_field(conversation) is not None,
        )
        return Chat(prompt, conversation, syntax)

    def grammar(self, chat: Chat) -> str | None:
        if not chat.syntax.constrained:
            return None
        # Only a model with a token for it opens a think block that its prompt did not close.
        decides_itself = THINK in self.tokenizer.control_tokens and not (
            chat.prompt.rstrip().endswith(END_THINK) or chat.conversation.ending == "continue"
        )
        return build_grammar(
            chat.conversation,
            self.call_format,
            self.tokenizer.grammar_tokens,
            starts_thinking=chat.syntax.starts_thinking,
            may_start_thinking=self.reasons and decides_itself,
        )


def call_format_named(name: str | None) -> CallFormat | None:
    if name is None:
        return None
    if found := calls.FORMATS.get(_CALL_FORMAT_ALIASES.get(name, name)):
        return found
    raise StartupError(f"--tool-call-parser {name}: choose from {', '.join(calls.FORMATS)}")


def _reasons(parser_name: str | None) -> bool:
    if parser_name not in (None, *REASONING_PARSERS):
        choices = ", ".join(REASONING_PARSERS)
        raise StartupError(f"--reasoning-parser {parser_name}: choose from {choices}")
    return parser_name is not None


def _is_v32(config: dict[str, Any]) -> bool:
    names = (config.get("model_type"), *(config.get("architectures") or ()))
    return "deepseek_v32" in names or "DeepseekV32ForCausalLM" in names


def _taught_by(templates: Templates | None) -> CallFormat | None:
    return calls.taught_by(templates.tool_use) if templates else None


def _ends_in_reasoning(prompt: str, conversation: Conversation) -> bool:
    begun = conversation.messages[-1].reasoning if conversation.ending == "continue" else ""
    return prompt.removesuffix(begun).rstrip().endswith(THINK)
