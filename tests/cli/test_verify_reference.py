"""`baton verify --reference` on prompts to which Baton adds what the template leaves out."""

import anyio

from baton_cli.verify.checks import reference
from baton_cli.verify.conversations import CONVERSATIONS
from tests.gateway.prompting import load, prompt_of


def test_tools_that_the_template_ignores_are_no_mismatch(odd, monkeypatch):
    model = load(odd, tool_call_parser="hermes")
    prompts = {
        name: prompt_of(model, *body["messages"], tools=body.get("tools", []))
        for name, body in CONVERSATIONS.items()
    }

    async def rendered(probe):
        return prompts

    monkeypatch.setattr(reference, "rendered", rendered)
    finding = anyio.run(reference.Reference(str(odd)).check_prompts, None)
    assert "# Tools" in prompts["tools"]
    assert (finding.status, finding.detail) == (
        "ok",
        "prompts match transformers for a chat and thinking",
    )
