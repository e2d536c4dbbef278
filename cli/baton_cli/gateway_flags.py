"""What a gateway would refuse of its flags, found without the model's tokenizer."""

from collections.abc import Iterator
from pathlib import Path

from baton_cli.peers.translation import Translation
from baton_core.errors import StartupError


def gateway_problems(line: Translation) -> Iterator[str]:
    from baton_gateway import families
    from baton_gateway.prompts.template import NamedTemplates
    from baton_gateway.prompts.template_files import read_templates

    calls = line.given("tool_call_parser")
    if calls and not families.call_format_named(calls):
        yield f"--tool-call-parser {calls}: choose from {', '.join(families.call_formats())}"
    reasoning = line.given("reasoning_parser")
    if reasoning and reasoning not in families.REASONING_FORMATS:
        yield f"--reasoning-parser {reasoning}: choose from {', '.join(families.REASONING_FORMATS)}"
    if template := line.given("chat_template"):
        try:
            NamedTemplates(read_templates(Path(template)), {}, None)
        except StartupError as error:
            yield f"--chat-template: {error}"
