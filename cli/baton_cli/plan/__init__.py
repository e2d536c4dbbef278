"""`baton plan`: what a model needs of each device, from its config.json alone."""

from baton_cli.plan.command import plan

__all__ = ["plan"]
