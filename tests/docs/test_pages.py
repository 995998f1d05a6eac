"""The manual's links, its index, and the commands that it names in passing."""

import re

import pytest

from berth.cli.main import COMMANDS
from tests.docs.pages import PAGES, ROOT, Command, code_blocks, command_blocks, prose, read
from tests.docs.terminal import find_command, flags_of

LANGUAGES = {"sh", "console", "text", "yaml", "json", "toml", "python", "markdown", "mermaid"}


def everywhere(pattern):
    return [(page, found) for page in PAGES for found in re.findall(pattern, prose(read(page)))]


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_commands_are_found_in_both_kinds_of_block():
    text = "1. Run:\n\n   ```sh\n   a \\\n     b &  # c\n   # d\n   e '#f'\n   ```\n```console\n$ g\n$ h\ni\n...\n```\n"
    assert command_blocks(text) == [[Command("a b"), Command("e '#f'")], [Command("g"), Command("h", "i\n...")]]


@pytest.mark.parametrize(("printed", "want"), [("a\nb\nc\n", True), ("a\nb\n", False), ("z\na\nc", False)])
def test_dots_in_an_output_stand_for_anything(printed, want):
    assert Command("x", "a\n...\nc").matches(printed) is want


def test_every_block_names_its_language_so_that_no_command_is_missed():
    blocks = [(page, *block) for page in PAGES for block in code_blocks(read(page))]
    assert [block for block in blocks if block[1] not in LANGUAGES] == []
    assert everywhere("```") == []


def test_the_commands_in_sentences_and_tables_have_real_subcommands_and_flags():
    wrong = []
    for page, text in everywhere(r"`berth\s([^`]+)`"):
        words = text.split()
        command, count = find_command(words)
        unknown = [word for word in words if word.startswith("-") and word.split("=")[0] not in flags_of(command)]
        if hasattr(command, "get_command"):
            unknown += [word for word in words[count : count + 1] if word.isalpha() and word.islower()]
        wrong += [(page, text, word) for word in unknown]
    assert wrong == []


def test_the_make_targets_in_sentences_and_tables_exist():
    targets = {*re.findall(r"^([\w-]+):", read("Makefile"), re.MULTILINE), "bench-NAME"}
    targets |= {f"bench-{path.stem}" for path in ROOT.glob("benchmarks/*.py")}
    assert [named for named in everywhere(r"`make\s([\w-]+)") if named[1] not in targets] == []


def test_every_benchmark_is_on_the_page_of_figures():
    benchmarks = [path.stem for path in ROOT.glob("benchmarks/*.py") if '"__main__"' in path.read_text()]
    assert [name for name in benchmarks if f"`make bench-{name}`" not in read("docs/performance.md")] == []


def test_the_index_has_every_page_and_the_readme_every_command():
    listed = {f"docs/{name}" for name in re.findall(r"\]\(([\w.-]+)\)", read("docs/README.md"))}
    assert {page for page in PAGES if page.startswith("docs/")} - listed == {"docs/README.md"}
    assert [name for name in COMMANDS if not re.search(rf"`(berth )?{name}\b", read("README.md"))] == []


def test_the_plugin_page_shows_the_example_that_is_tested():
    shown = dict(code_blocks(read("docs/plugins.md")))
    for language, file in (("python", "team_limit.py"), ("toml", "pyproject.toml"), ("yaml", "scheduler.yaml")):
        assert shown[language] in read(f"examples/plugin/{file}")


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page, (file, anchor) in everywhere(r"\]\((?!https?:)([^)#]*)#?([^)]*)"):
        path = (ROOT / page).parent / file if file else ROOT / page
        if not path.exists() or (anchor and anchor not in anchors(path)):
            broken.append((page, file, anchor))
    assert broken == []
