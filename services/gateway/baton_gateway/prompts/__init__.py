"""Turns a conversation into the text that a model was trained to continue."""

from typing import Protocol

from baton_gateway.request import Conversation


class PromptFormat(Protocol):
    def render(self, conversation: Conversation) -> str:
        """`conversation` has been through `history.normalize`."""
        ...
