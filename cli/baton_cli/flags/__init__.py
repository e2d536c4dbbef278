"""From a command line, its --config file and the variables, to validated settings."""

from baton_cli.flags.command_line import CommandLine, CommandLineError, read_command_line

__all__ = ["CommandLine", "CommandLineError", "read_command_line"]
