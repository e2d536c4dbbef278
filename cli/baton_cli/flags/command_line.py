"""A whole command line: flags over the --config file, over variables, over defaults."""

import os
from dataclasses import dataclass
from pathlib import Path

from baton_cli.flags.arguments import Arguments
from baton_cli.flags.config_file import read_config_file
from baton_cli.flags.translating import translate
from baton_cli.flags.validation import validate
from baton_cli.gateway_flags import gateway_problems
from baton_cli.peers.translation import Translation
from baton_core.errors import StartupError
from baton_core.layout import Role
from baton_core.settings import Settings, flag

_KEY_VARIABLES = {"VLLM_API_KEY": "api_key", "SGLANG_ADMIN_API_KEY": "admin_api_key"}
_MODEL_FLAGS = ("--model", "--model-path")
# The commands that start a gateway, or speak for one. doctor has a row of its own for this.
_CHECK_GATEWAY = ("serve", "gateway", "plan")


@dataclass(frozen=True)
class CommandLine:
    settings: Settings
    role: Role | None  # if a peer's flag asks for one worker, and not for a mesh
    notices: list[str]
    implied: list[str]  # the settings that a peer's flags gave in proportion to the layout


class CommandLineError(StartupError):
    def __init__(self, problems: list[str]) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems


def read_command_line(command: str, arguments: Arguments) -> CommandLine:
    """Also exports the variables that some of the peers' flags stand for."""
    config = arguments.last("--config")
    from_file = read_config_file(Path(config.value)) if config else Arguments()
    problems = [*from_file.problems, *arguments.problems]
    model = _model(arguments, from_file, problems)
    may_hide_model = bool(problems)  # an unknown flag takes the words after it
    flags = [
        given
        for given in (*from_file.flags, *arguments.flags)
        if given.flag.name not in (*_MODEL_FLAGS, "--config")
    ]
    line = Translation(command)
    if model is not None:
        line.values["model_path"] = model
    refusals = translate(line, flags)
    _take_peers_keys(line)
    os.environ.update(line.environment)
    settings = validate(line, refusals)
    problems += refusals.values()
    if command in _CHECK_GATEWAY and line.role is None:
        problems += gateway_problems(line)
    if command != "doctor" and not (line.given("model_path") or may_hide_model):
        problems.append("no model was given; name a folder or a model on the hub")
    if problems or settings is None:
        raise CommandLineError(problems)
    return CommandLine(settings, line.role, line.notices, line.implied)


def _take_peers_keys(line: Translation) -> None:
    """A server that its peer would guard must not start open."""
    for variable, name in _KEY_VARIABLES.items():
        if (key := os.environ.get(variable)) and not line.given(name):
            line.flag = variable
            line.set(name, key)
            line.note(f"is taken as {flag(name)}")


def _model(arguments: Arguments, from_file: Arguments, problems: list[str]) -> str | None:
    by_flag = arguments.last(*_MODEL_FLAGS)
    in_file = from_file.last(*_MODEL_FLAGS)
    if by_flag and arguments.model not in (None, by_flag.value):
        problems.append(f"the model is given twice: {arguments.shown_model} and {by_flag.value}")
    if arguments.model:
        return arguments.model
    named = by_flag or in_file
    # In `--api-key KEY MODEL`, a flag that takes several values has taken the model too.
    lists = [each.value for each in arguments.flags if each.flag.takes.is_list and each.value[1:]]
    if lists and (named is None or lists[-1][-1] == named.value):
        return str(lists[-1].pop())
    return named.value if named else None
