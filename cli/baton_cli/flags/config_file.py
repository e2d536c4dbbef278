"""`--config FILE`: YAML whose keys are flags without their dashes."""

import json
from collections.abc import Iterator
from pathlib import Path

import yaml

from baton_cli.flags.arguments import Arguments
from baton_cli.flags.spellings import OWN_FLAGS, SPELLINGS, full_spelling
from baton_core.errors import StartupError
from baton_core.text_files import read_text

_NULL = "tag:yaml.org,2002:null"


def read_config_file(path: Path) -> Arguments:
    arguments = Arguments()
    try:
        for key, value in _entries(path):
            where = f"{path}, line {key.start_mark.line + 1}: "
            try:
                _add(arguments, str(key.value), value, where)
            except ValueError as error:
                arguments.problems.append(f"{where}{error}")
    except yaml.YAMLError as error:
        arguments.problems.append(_describe(error, path))
    except StartupError as error:
        arguments.problems.append(f"--config {error}")
    return arguments


def _entries(path: Path) -> Iterator[tuple[yaml.Node, yaml.Node]]:
    """As nodes, which keep the text: YAML would read a name 3.10 as 3.1, and a key 0123 as 83."""
    for document in yaml.compose_all(read_text(path.expanduser()), yaml.SafeLoader):
        if isinstance(document, yaml.MappingNode):
            yaml.SafeLoader("").flatten_mapping(document)
            yield from document.value
        elif document.tag != _NULL:
            raise StartupError(f"{path} must have a line for each flag, such as tp-size: 8")


def _add(arguments: Arguments, key: str, node: yaml.Node, where: str) -> None:
    name, _, keys = key.strip().partition(".")
    spelling = full_spelling(name if name.startswith("-") else f"--{name}")
    flag, _ = SPELLINGS[spelling]
    if flag.name == "--config":
        raise ValueError("a config file cannot name another")
    if node.tag == _NULL or (isinstance(node, yaml.SequenceNode) and not node.value):
        return
    if not isinstance(node, yaml.SequenceNode):
        values = [_text(node)]
    elif flag.takes.is_list:
        values = list(map(_text, node.value))
    elif flag.name in OWN_FLAGS:
        raise ValueError(f"{spelling} takes one value, and not a list")
    else:
        values = [_text(node)]
    arguments.add(spelling, keys, values, where)


def _text(node: yaml.Node) -> str:
    if isinstance(node, yaml.ScalarNode):
        # A block scalar ends with a line break that nobody means.
        return str(node.value).removesuffix("\n")
    try:
        return json.dumps(yaml.SafeLoader("").construct_document(node), default=str)
    except TypeError:
        raise ValueError("the keys of a mapping must be text; put them in quotes") from None


def _describe(error: yaml.YAMLError, path: Path) -> str:
    """PyYAML's own message quotes the line, which may hold a key."""
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return f"{path} is not valid YAML: it has a control character"
    problem = str(error.problem)
    if "'\\t'" in problem:
        problem = "it has a tab, where YAML takes only spaces"
    elif "'" in problem:
        problem = "check the indentation, and put a value with special characters in quotes"
    return f"{path}, line {error.problem_mark.line + 1}, is not valid YAML: {problem}"
