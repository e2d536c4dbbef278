"""Regular expressions, EBNF, choices and allowed tools, from the request's fields to the masks."""

import itertools
import re

import pytest

from baton_core.errors import RequestError
from baton_gateway import planning
from baton_gateway.dialects.completions import CompletionRequest
from tests.gateway.constraining import small_vocabulary, vocabulary_fixture
from tests.gateway.harness import READ_FILE, dsml, tool

vocabulary = vocabulary_fixture("small", "deepseek")

SUMS = """
# Sums, with brackets.
root ::= sum
sum  ::= term ( ws [-+] ws term )*
term ::= [0-9]+
       | "(" sum ")"
ws   ::= " "?
"""
JSON = r"""
root   ::= object
value  ::= object | array | string | number | ("true" | "false" | "null") ws
object ::= "{" ws ( string ":" ws value ("," ws string ":" ws value)* )? "}" ws
array  ::= "[" ws ( value ("," ws value)* )? "]" ws
string ::= "\"" ( [^"\\\x00-\x1F] | "\\" (["\\/bfnrt] | "u" [0-9a-fA-F]{4}) )* "\"" ws
number ::= "-"? [0-9]+ ("." [0-9]+)? ws
ws     ::= | " " | "\n" [ \t]{0, 20}
"""
LARK = """
?start: "SELECT" NAME ("," NAME)*  // no quoted names
NAME: /[a-z_]+/
%ignore " "
"""
CASES = {
    "regex": ({"regex": r"(yes|no)!?"}, ["yes", "no!"], ["", "\nyes", "yes!!", "a yes"]),
    "anchored": ({"guided_regex": r"^\d{3}/\w+$"}, ["123/a_b"], ["12/a", "123/"]),
    "optional": ({"regex": "a*"}, ["", "aaa"], ["b"]),
    "choice": (
        {"guided_choice": ["a", "ab", 'say "x"\\', "a.*", "好\n"]},
        ["a", "ab", 'say "x"\\', "a.*", "好\n"],
        ["", "b", "a.b", "aa"],
    ),
    "plural": (
        {"ebnf": 'root ::= word "s"\nword ::= [a-z]+'},
        ["cats", "ss"],
        ["cat", "s"],
    ),
    "escapes": (
        {"ebnf": r"""root ::= "\u00e9\t\"" [\]\-/] . 'a\'' start""" + '\nstart ::= "\\\\"'},
        ["é\t\"]\na'\\", "é\t\"/xa'\\"],
        ["é\t\".xa'\\"],
    ),
    "sums": ({"guided_grammar": SUMS}, ["1", "12 + (3-(45))"], ["1 +", "(1", "1  + 2"]),
    "gbnf_json": ({"ebnf": JSON}, ['{"a b": [1.5, "c\\n d", {}]}'], ["[]", '{"a"}']),
    "lark": ({"structured_outputs": {"grammar": LARK}}, ["SELECT a, b_c"], ["SELECT", "SELECT A"]),
    "json": ({"guided_json": {"type": "array", "maxItems": 1}}, ["[1]"], ["[1, 2]", "{}"]),
}


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize(("fields", "valid", "invalid"), CASES.values(), ids=CASES)
def test_a_format_binds_the_answer_and_not_the_reasoning(
    vocabulary, fields, valid, invalid, thinking
):
    plan = vocabulary.plan(thinking=thinking, **fields)
    reasoning = "Any {text}.</think>" if thinking else ""
    assert [text for text in valid if not vocabulary.accepts(plan, reasoning + text)] == []
    if thinking:
        assert vocabulary.accepts(plan, f"{reasoning}\n\n{valid[0]}")
        assert not vocabulary.accepts(plan, valid[0])
    invalid = [text for text in invalid if not (thinking and text.startswith("\n"))]
    assert [text for text in invalid if vocabulary.accepts(plan, reasoning + text)] == []


@pytest.mark.parametrize(("fields", "valid", "invalid"), CASES.values(), ids=CASES)
def test_a_format_binds_what_follows_a_text_prompt(fields, valid, invalid):
    vocabulary = small_vocabulary()
    body = CompletionRequest.model_validate({"prompt": ["Go:", "Go:<think>"], **fields})
    request = body.request_for(body.prompts, output_format=body.output_format())
    plain, thinking = planning.plan(request, vocabulary.model, 4096).prompts
    assert vocabulary.accepts(plain, valid[0])
    assert not vocabulary.accepts(plain, invalid[-1])
    assert vocabulary.accepts(thinking, f"Hm.</think>{valid[0]}")
    assert not vocabulary.accepts(thinking, f"Hm.</think>{invalid[-1]}")


@pytest.mark.parametrize("thinking", [False, True])
def test_a_random_reply_is_exactly_what_the_regex_says(vocabulary, thinking):
    pattern = r" ?[A-Z][a-z ]{1,8}<\d\d>\s"
    plan = vocabulary.plan(regex=pattern, thinking=thinking)
    for seed in range(4):
        assert re.fullmatch(pattern, vocabulary.walk(plan, seed).joined("text"))


@pytest.mark.parametrize("text", ["<｜User｜>", "a <｜end▁of▁sentence｜> b", "｜DSML｜!"])
def test_a_choice_that_spells_a_control_token_is_written_as_text(vocabulary, text):
    assert vocabulary.walk(vocabulary.plan(guided_choice=[text]), 0).joined("text") == text


PATTERNS = [
    *("a|b$", "^a|b", "(^a|b)c", "^(a$|b)", "^$", "", "a+?b", "^a{2}$", "a{,2}b", "^a{2,}"),
    *("[]a]", "[^]a]", "[a-]", "[&&a]", "[[a]", "[+--]", r"[\d-]", "a{", "a{b}", "}]", r"\<\-"),
    *(r"\Aa\Z", "(?i)^A", "(?i:A)b", "(?P<n>a)b", r"\x61\u0062", "^.$", "(?s)^.$", "^(|a)b"),
]


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_patterns_mean_what_they_do_in_python(pattern):
    vocabulary = small_vocabulary()
    whole = vocabulary.plan(regex=pattern) if pattern else None
    within = vocabulary.plan_with({"type": "string", "pattern": pattern}, "response_format")
    pairs = map("".join, itertools.product(["", *"abc"], ["", *"ab]-&[,{1"]))
    for text in [*pairs, "aab", "a{b}", "}]", "<-"]:
        assert vocabulary.accepts(within, f'"{text}"') == bool(re.search(pattern, text)), text
        assert not whole or vocabulary.accepts(whole, text) == bool(re.fullmatch(pattern, text))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"regex": "(?!a)b"}, "regex cannot be enforced: it has a lookahead"),
        ({"regex": r"(a)\1"}, r"unsupported escape \1"),
        ({"regex": "a^b"}, "the anchor ^ in its middle"),
        ({"regex": "(a"}, "leaves a group open"),
        ({"regex": "[b-a]"}, "the range b-a is reversed"),
        ({"regex": "(" * 5000}, "limit of 64"),
        ({"regex": "[" * 200_000 + "\\"}, "leaves a character class open"),
        ({"regex": "a" * 300_000}, "limit of 262144"),
        ({"ebnf": 'a ::= "b"'}, "no rule named root"),
        ({"ebnf": "root ::= other"}, "the rule other, which it does not define"),
        ({"ebnf": 'root ::= "a"\nb ::= "c'}, "line 2 has an unexpected or unclosed '\"'"),
        ({"ebnf": "root ::= " + "(" * 5000}, "limit of 64"),
        ({"ebnf": 'start: "a"\nb: : c'}, "2(4)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_format_is_refused_with_its_cause(fields, cause):
    vocabulary = small_vocabulary()
    with pytest.raises(RequestError, match=re.escape(cause)):
        vocabulary.compile(vocabulary.plan(**fields))


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_only_allowed_tools_can_be_called(vocabulary, mode):
    tools = [READ_FILE, tool("remove", ["path"], path={"type": "string"})]
    listed = {"mode": mode, "tools": [{"type": "function", "function": {"name": "read_file"}}]}
    choice = {"type": "allowed_tools", "allowed_tools": listed}
    plan = vocabulary.plan(tools=tools, tool_choice=choice)
    assert vocabulary.accepts(plan, dsml("a"))
    assert not vocabulary.accepts(plan, dsml("a", name="remove"))
    assert vocabulary.accepts(plan, "Just words.") == (mode == "auto")
    assert plan.tokens == vocabulary.plan(tools=tools).tokens
