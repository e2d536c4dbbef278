"""What the model is shown for a conversation."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress

from baton_cli.client.server import Refusal, ServerError
from baton_cli.verify.conversations import CONVERSATIONS, TOOL
from baton_cli.verify.findings import Finding, Unchecked, listing
from baton_cli.verify.known_prompts import known_prompts_for
from baton_cli.verify.known_prompts.base import KnownPrompts
from baton_cli.verify.probe import Probe

_CONTEXT = 30  # characters on each side of a difference


async def prompt_format(probe: Probe) -> Finding:
    if not (prompts := await rendered(probe)):
        raise Unchecked("the server does not show a chat's prompt through /tokenize")
    known = await known_prompts_for(probe, prompts)
    missing = None
    for name, prompt in prompts.items():
        for text in _must_hold(name, known):
            if text in prompt:
                continue
            if found := re.search(r"\s*".join(map(re.escape, text.split())), prompt):
                return _mismatch(name, found[0], text, "it should have")
            missing = missing or f"the prompt for {name} lacks {text[:_CONTEXT]!r}"
    if known and not await _has_template(probe):
        return compare_prompts(prompts, known.prompts, known.title)
    if missing:  # a template is the operator's choice, so this is no fault of the server
        return Finding(status="warn", detail=f"with the server's chat template, {missing}")
    return Finding(status="ok", detail=f"text arrives intact for {listing(prompts)}")


async def rendered(probe: Probe) -> dict[str, str]:
    """The prompt for each conversation that the server takes."""
    prompts = {}
    for name, conversation in CONVERSATIONS.items():
        if tokens := await probe.tokenize(**conversation):
            body = {"model": probe.server.model, "tokens": tokens, "skip_special_tokens": False}
            with suppress(Refusal):
                match await probe.server.call("/detokenize", body):
                    case {"prompt": str(text)} | {"text": str(text)}:
                        prompts[name] = text
    return prompts


async def counted(probe: Probe) -> dict[str, int]:
    """The length of each conversation's prompt, which even a server that hides it will tell."""
    lengths = {}
    for name, conversation in CONVERSATIONS.items():
        with suppress(ServerError):
            lengths[name] = (await probe.ask({**conversation, "max_tokens": 1})).prompt_tokens
    return {name: length for name, length in lengths.items() if length}


def compare_lengths(found: Mapping[str, int], expected: Mapping[str, int], source: str) -> Finding:
    """Only a warning, since lengths do not show which of the two is right."""
    if not (names := [name for name in expected if name in found]):
        raise Unchecked(f"the server and {source} do not both count a chat's prompt")
    if unequal := [name for name in names if found[name] != expected[name]]:
        counts = listing(f"{found[name]} against {expected[name]} for {name}" for name in unequal)
        return Finding(status="warn", detail=f"prompts differ from {source}'s in tokens: {counts}")
    return Finding(status="ok", detail=f"prompts are as long as {source}'s for {listing(names)}")


def compare_prompts(found: Mapping[str, str], expected: Mapping[str, str], source: str) -> Finding:
    if not (names := [name for name in expected if name in found]):
        raise Unchecked(f"the server and {source} do not both show a chat's prompt")
    for name in names:
        if found[name] != expected[name]:
            return _mismatch(name, found[name], expected[name], f"{source} has")
    return Finding(status="ok", detail=f"prompts match {source} for {listing(names)}")


def _must_hold(name: str, known: KnownPrompts | None) -> list[str]:
    """Texts that any format passes on unchanged."""
    conversation = CONVERSATIONS[name]
    texts = [message["content"] for message in conversation["messages"] if message["content"]]
    if "tools" in conversation:
        texts.append(known.tools_preamble if known else TOOL["function"]["description"])
    return texts


def _mismatch(name: str, found: str, expected: str, where: str) -> Finding:
    same = len(os.path.commonprefix([found, expected]))  # noqa: RUF071 (these are not paths)
    near = slice(max(same - _CONTEXT, 0), same + _CONTEXT)
    part = "the prompt format"
    if "".join(found.split()) == "".join(expected.split()):
        lost = expected.count("\n") - found.count("\n")
        part += f", which loses {lost} blank line(s)" if lost > 0 else ", which changes white space"
    detail = f"the prompt for {name} has {found[near]!r} where {where} {expected[near]!r}"
    return Finding(status="fail", detail=detail, part=part)


async def _has_template(probe: Probe) -> bool:
    with suppress(Refusal):
        match await probe.server.call("/tokenizer_info"):
            case {"chat_template": str()}:
                return True
    return False
