"""The manual against the code. `make release-check` also runs its examples."""

import re
import shlex

import pytest
import typer.main

from baton_cli.main import app
from tests.support.manual import PAGES, ROOT, examples
from tools import describe_settings

BATON = typer.main.get_command(app)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def flags_of(*commands):
    return {flag for command in commands for each in command.params for flag in each.opts}


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][\w-]*", text))


def prose_of(page):
    """Without the code blocks, in which a comment would look like a heading."""
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)


def anchors_of(page):
    titles = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


def broken_links(page):
    links = re.findall(r"\]\((?!https?:)([^)]*)\)", prose_of(page))
    return [link for link in links if not resolves(link, page)]


@each_page
def test_links_lead_somewhere(page):
    assert broken_links(page) == []


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `real` heading\n```sh\n# comment\n```\n"
        "[a](#a-real-heading) [b](page.md#comment) [c](missing.md) [d](https://example.com)\n"
    )
    assert broken_links(page) == ["page.md#comment", "missing.md"]


def test_the_readmes_table_lists_every_page():
    rows = re.findall(r"^\|.*", prose_of(ROOT / "README.md"), re.M)
    table = "\n".join(rows)
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in table] == []


@each_page
def test_examples_use_commands_and_flags_that_exist(page):
    blocks = "".join(examples(page, "sh") + examples(page, "console")).replace("\\\n", "")
    inline = "\n".join(re.findall(r"`(baton [a-z][^`\n]*)`", page.read_text()))
    for name, rest in re.findall(r"(?:^|[$|] )baton (\w+)([^|\n]*)", f"{blocks}\n{inline}", re.M):
        words = shlex.split(rest, comments=True)
        assert flags_in(" ".join(words)) <= flags_of(BATON.commands[name]) | {"--help"}, name


def test_migration_leads_to_flags_that_exist():
    """Those that keep their names, and the right-hand column."""
    lines = (ROOT / "docs" / "migrating.md").read_text().splitlines()
    ours = flags_in("\n".join(line.split(" | ")[-1] for line in lines))
    assert len(ours) > 40 and ours <= flags_of(BATON.commands["serve"])


def test_make_settings_has_been_run():
    for path, text in describe_settings.expected().items():
        assert path.read_text() == text, f"{path.name} is out of date: run `make settings`"
