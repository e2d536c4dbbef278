"""What the gateway takes from a model's folder, with transformers as the judge."""

import json
import shutil

import pytest
from transformers import AutoTokenizer

from baton_core.errors import StartupError
from baton_gateway.tokenizer import QUOTE
from tests.gateway.harness import HELLO, READ_FILE, V32
from tests.gateway.prompting import load, prompt_of, say, tokens_of
from tests.support import odd_checkpoints
from tests.support.odd_checkpoints import CHATML, TOOL_TEMPLATE, edit_json, edit_tokenizer_config

CONFIG = "tokenizer_config.json"
MAP = "special_tokens_map.json"
LLAMA = {"tokenizer_class": "LlamaTokenizerFast"}
NAMING = "{{ bos_token }}{{ sep_token }}{{ boi_token }}{{ eos_token }}" + CHATML
STRIPPING = {"content": "<|im_start|>", "lstrip": True, "special": True}


@pytest.mark.parametrize(
    "files",
    [
        {},
        {CONFIG: LLAMA},
        {CONFIG: LLAMA | {"legacy": True}},
        {CONFIG: LLAMA | {"add_prefix_space": False}},
        {CONFIG: {"add_bos_token": True}, "tokenizer.json": {"post_processor": None}},
        {CONFIG: {"add_bos_token": False, "add_eos_token": True}},
        {CONFIG: {"added_tokens_decoder": {"3": STRIPPING, "330": {"content": "<new>"}}}},
        {CONFIG: {"added_tokens_decoder": {"3": STRIPPING}}, MAP: {"bos_token": "<unk>"}},
        {CONFIG: {"additional_special_tokens": ["<new>"], "pad_token": "<|im_end|>"}},
        {CONFIG: {"sep_token": "<unk>", "extra_special_tokens": {"boi_token": "<new>"}}},
        {CONFIG: {"bos_token": None}},
        {MAP: {"bos_token": {"content": "<|im_start|>"}, "eos_token": "<|im_end|>"}},
        {"added_tokens.json": {"at on": 331, "<new>": 330}},
    ],
    ids=str,
)  # fmt: skip
def test_texts_and_chats_get_the_tokens_that_transformers_gives(odd, files):
    edit_tokenizer_config(odd, chat_template=NAMING)
    for name, changes in files.items():
        edit_json(odd / name, **changes)
    model = load(odd)
    oracle = AutoTokenizer.from_pretrained(odd)
    for text in ("the cat sat on a mat", " a <new>dog</s>ran <|im_start|> the"):
        assert model.tokenizer.encode(text, add_special_tokens=True) == oracle.encode(text)
    # A text that ends in "<" is quoted, which takes another way through the tokenizer.
    for last in ("the dog", "the dog <"):
        messages = [say("user", "the cat sat on a mat"), say("assistant", "a"), say("user", last)]
        assert (QUOTE in prompt_of(model, *messages)) == last.endswith("<")
        expected = oracle.apply_chat_template(messages, add_generation_prompt=True)
        assert tokens_of(model, *messages) == expected["input_ids"]
    assert model.eos_tokens == {2, oracle.eos_token_id}


def test_a_token_that_only_the_config_adds_cannot_be_written_by_a_user(odd):
    edit_tokenizer_config(odd, additional_special_tokens=["<new>"])
    model = load(odd)
    assert model.tokenizer.control_tokens["<new>"] not in tokens_of(model, say("user", "<new>"))


def test_quoted_text_gets_its_special_tokens_too(odd):
    tokenizer = load(odd).tokenizer
    assert tokenizer.encode(tokenizer.quote("a <"), add_special_tokens=True) == (
        tokenizer.encode("a <", add_special_tokens=True)
    )


def test_v3s_text_starts_with_its_bos_as_in_sglang(tmp_path):
    folder = shutil.copytree(V32, tmp_path / "model")
    assert load(folder).tokenizer.encode("a", add_special_tokens=True)[0] != 0
    edit_tokenizer_config(folder, **LLAMA, add_bos_token=True)
    tokenizer = load(folder).tokenizer
    assert tokenizer.encode("a", add_special_tokens=True) == [0, *tokenizer.encode("a")]


def test_every_file_may_name_an_end_token(odd):
    odd_checkpoints.eos_in_tokenizer_only(odd)
    assert load(odd).eos_tokens == {2, 4}
    edit_json(odd / "generation_config.json", eos_token_id=[7, -1, 384])
    assert load(odd).eos_tokens == {2, 4, 7}


def named_in_files(folder):
    edit_tokenizer_config(folder, chat_template="{{ messages }} is not used")
    (folder / "additional_chat_templates").mkdir()
    (folder / "chat_template.jinja").write_text(CHATML)
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text(TOOL_TEMPLATE)
    (folder / "additional_chat_templates" / "rag.jinja").write_text("{{ documents }}")


def named_in_an_object(folder):
    edit_tokenizer_config(folder, chat_template={"tool_use": TOOL_TEMPLATE, "default": CHATML})


@pytest.mark.parametrize("tools", [[], [READ_FILE]], ids=["chat", "tools"])
@pytest.mark.parametrize(
    "form", [odd_checkpoints.named_templates, named_in_files, named_in_an_object]
)
def test_named_templates_are_chosen_as_in_transformers(odd, form, tools):
    form(odd)
    expected = AutoTokenizer.from_pretrained(odd).apply_chat_template(
        HELLO, tools or None, add_generation_prompt=True, tokenize=False
    )
    assert prompt_of(load(odd), *HELLO, tools=tools) == expected
    assert ("read_file" in expected) == bool(tools)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "content",
    [
        {"chat_template": CHATML},
        {"bos_token": "<s>", "chat_template": [{"name": "default", "template": CHATML}]},
        {"default": CHATML},
        CHATML,
    ],
    ids=["chat_template.json", "tokenizer_config.json", "object", "string"],
)
def test_a_json_file_gives_the_template_inside_it(odd, content, encoding):
    expected = prompt_of(load(odd), *HELLO)
    edit_tokenizer_config(odd, chat_template=[{"name": "rag", "template": "unusable"}])
    (odd / "given.txt").write_text(json.dumps(content), encoding)
    assert prompt_of(load(odd, chat_template=odd / "given.txt"), *HELLO) == expected


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ('{"name": "x", "sep_style": "CHATML", "messages": []}', "JSON without a chat_template"),
        ('{"chat_template": "{{ messages }}",}', "cannot be read as JSON"),
        ('{"chat_template": 5}', "has no text named default"),
    ],
)
def test_other_json_is_no_template(odd, text, named):
    (odd / "given.json").write_text(text)
    with pytest.raises(StartupError, match=named):
        load(odd, chat_template=odd / "given.json")


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        (CONFIG, {"split_special_tokens": True}, "split_special_tokens"),
        (CONFIG, {"added_tokens_decoder": ["<s>"]}, "tokenizer files in .* are malformed"),
        (CONFIG, {"chat_template": [{"name": "rag", "template": "x"}]}, r"among \['rag'\]"),
        ("config.json", {"eos_token_id": "</s>"}, "eos_token_id must be a token id"),
        ("generation_config.json", {"top_p": 90}, "generation_config.json: top_p"),
        ("generation_config.json", {"temperature": "0.7"}, "temperature must be a number"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(odd, name, changes, named):
    edit_json(odd / name, **changes)
    with pytest.raises(StartupError, match=named):
        load(odd)


def test_generation_settings_are_applied_or_named_in_a_warning(odd, caplog):
    settings = {"temperature": 0.6, "top_k": -1, "num_beams": 1, "suppress_tokens": [5]}
    edit_json(odd / "generation_config.json", **settings)
    model = load(odd)
    model.warn_of_mismatch()
    assert model.sampling_defaults == {"temperature": 0.6, "top_k": 0}
    assert caplog.messages == ["Baton does not apply generation_config.json's suppress_tokens."]
