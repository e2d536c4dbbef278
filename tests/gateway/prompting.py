"""Short ways to write a conversation, and to see its prompt."""

import shutil

from baton_core.settings import Settings
from baton_gateway.dialects.chat import ChatFields
from baton_gateway.model import Model
from tests.gateway.harness import V32
from tests.support.odd_checkpoints import edit_config

BOS = "<｜begin▁of▁sentence｜>"
EOS = "<｜end▁of▁sentence｜>"
USER = "<｜User｜>"
ASSISTANT = "<｜Assistant｜>"


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calling(*ids, arguments=None, **fields):
    calls = [
        {"id": id, "function": {"name": "read_file", "arguments": arguments or {"path": id}}}
        for id in ids
    ]
    return say("assistant", None, tool_calls=calls, **fields)


def result(id):
    return say("tool", id.upper(), tool_call_id=id)


def with_real_tokenizer(folder, public_data, **config):
    """V3.2's config, and the tokenizer of DeepSeek's that has the DSML token."""
    shutil.copyfile(public_data / "deepseek-v3.2" / "config.json", folder / "config.json")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(public_data / "deepseek-v4" / name, folder / name)
    edit_config(folder, **config)
    return folder


def load(name=V32, **flags):
    return Model(Settings.load(model_path=str(name), **flags))


def chat_of(model, *messages, **body):
    return model.render(ChatFields.model_validate({"messages": messages, **body}).conversation())


def prompt_of(model, *messages, **body):
    return chat_of(model, *messages, **body).prompt


def tokens_of(model, *messages, **body):
    return model.tokenizer.encode(prompt_of(model, *messages, **body))
