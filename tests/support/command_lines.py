"""Command lines, read in the test's own process."""

import shlex

import pytest

from baton_cli.flags import CommandLineError, read_command_line
from baton_cli.flags.arguments import split_words


def read(text, command="serve"):
    return read_command_line(command, split_words(shlex.split(text)))


def given(text, command="serve"):
    """The settings that differ from the defaults, apart from the model."""
    settings = read(text, command).settings
    return settings.model_dump(exclude_defaults=True, exclude={"model_path"}, mode="json")


def problems(text, command="serve"):
    with pytest.raises(CommandLineError) as error:
        read(text, command)
    return error.value.problems
