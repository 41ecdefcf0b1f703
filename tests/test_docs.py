"""The manual's programs print what it shows, its links lead somewhere, and it stays short.

A `python` block is a whole program. The next block is its output: `text` for one run, or `console` for several, each
after a `$ python NAME ARGUMENTS` line. In either, `…` stands for any text within a line.
"""

import json
import os
import re
import signal
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PATTERNS = ("*.md", "docs/**/*.md", "contributing/*.md", "benchmarks/*.md", "examples/*.md", "examples/*/*.md")
PAGES = sorted(page for pattern in PATTERNS for page in ROOT.glob(pattern))
FENCE = re.compile(r"^(`{3,})(\w*)\n(.*?)^\1$", re.M | re.S)
SURFACE = (ROOT / "tests/public_surface.txt").read_text()
MAX_PAGES, MAX_WORDS = 32, 34_000
# Importing the runtime costs several times what an example does, so each is forked from a process that has done it.
FORKER = """
import gc, json, os, runpy, signal, sys
import asyncio, tercet.runtime.runtime, tercet.runtime.backend, tercet.gateway.server.serve

for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
    del os.environ[name]
gc.freeze()
for line in sys.stdin:
    if child := os.fork():
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        continue
    folder, sys.argv = json.loads(line)
    os.chdir(folder)
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        os.dup2(os.open(name, os.O_RDWR | os.O_CREAT | (os.O_TRUNC if number else 0)), number)
    signal.alarm(60)
    runpy.run_path(sys.argv[0], run_name="__main__")
    break
"""


def name(page):
    return str(page.relative_to(ROOT).with_suffix(""))


def programs(page):
    blocks = [*FENCE.findall(page.read_text()), ("", "", "")]
    return [(code, kind, output) for (_, language, code), (_, kind, output) in pairwise(blocks) if language == "python"]


@pytest.fixture(scope="module")
def forker():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    environment = {**os.environ, "PYTHONUNBUFFERED": ""}  # A program that is killed must have flushed what it shows.
    with subprocess.Popen([sys.executable, "-c", FORKER], text=True, env=environment, **pipes) as process:
        yield process


def run(forker, code, command, folder):
    """What the program writes to a pipe, if its user presses Enter."""
    arguments = command.split()
    (folder / arguments[0]).write_text(code)
    (folder / "stdin").write_text("\n")
    print(json.dumps([str(folder), arguments]), file=forker.stdin, flush=True)
    status = int(forker.stdout.readline())
    assert status in (0, -signal.SIGKILL), (folder / "stderr").read_text()
    return (folder / "stdout").read_text() + ("Killed\n" if status else "")


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def pages_in(text):
    return re.findall(r"([\w/-]+\.md)\b", text)


@pytest.mark.parametrize(
    ("code", "kind", "output"),
    [
        pytest.param(*program, id=f"{name(page)}-{number}")
        for page in PAGES
        for number, program in enumerate(programs(page), 1)
    ],
)
def test_a_program_prints_what_the_manual_shows(code, kind, output, forker, tmp_path):
    assert kind in ("text", "console"), "follow a program with its output, or fence a fragment as `py`"
    if kind == "text":
        printed = run(forker, code, "program.py", tmp_path)
    else:
        commands = re.findall(r"^\$ python (.*)", output, re.M)
        printed = "".join(f"$ python {command}\n{run(forker, code, command, tmp_path)}" for command in commands)
    if not re.fullmatch(".*".join(map(re.escape, output.rstrip().split("…"))), printed.rstrip()):
        assert printed.rstrip() == output.rstrip()


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_every_link_within_the_project_resolves(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_the_index_and_the_site_list_every_page():
    navigation = pages_in((ROOT / "mkdocs.yml").read_text())
    assert set(navigation) == {str(page.relative_to(ROOT / "docs")) for page in ROOT.glob("docs/**/*.md")}
    listed = [page for page in navigation[1:] if page == "api/index.md" or not page.startswith("api/")]
    assert pages_in((ROOT / "docs/index.md").read_text().partition("\n## ")[2]) == listed
    table = re.findall(r"\(docs/(\S+\.md)\)", (ROOT / "README.md").read_text().partition("## Manual")[2])
    assert [page for page in table if page != "index.md"] == listed


def test_the_manual_stays_short():
    assert len(list(ROOT.glob("docs/*.md"))) <= MAX_PAGES
    assert sum(len(page.read_text().split()) for page in ROOT.glob("docs/**/*.md")) <= MAX_WORDS


def row(text, name):
    rows = [line for line in text.splitlines() if line.startswith("|")]
    return " ".join(line for line in rows if re.search(rf"`{re.escape(name)}[` ]", line.split("|")[1]))


@pytest.mark.parametrize(
    ("pattern", "pages"),
    [
        (r"^method (\S+)\((.*)\)", ("docs/protocol.md", "contributing/stored-format.md")),
        (r"^event session\.(\S+) \d+ \((.*)\)", ("docs/events.md",)),
        (r"^command (\S+)()", ("docs/command-line.md",)),
    ],
    ids=("methods", "events", "commands"),
)
def test_the_reference_has_a_row_with_every_field_of_the_public_surface(pattern, pages):
    text = "\n".join((ROOT / page).read_text() for page in pages)
    said_once_for_a_table = {"session_id", "call_id", "cursor", "limit"}
    found = re.findall(pattern, SURFACE, re.M)
    assert found
    assert [name for name, _ in found if not row(text, name)] == []
    fields = [(name, field) for name, listed in found for field in re.findall(r"\w+", listed)]
    named = {(name, field) for name, _ in found for field in re.findall(r"`(\w+)\??`", row(text, name))}
    assert [each for each in fields if each not in named and each[1] not in said_once_for_a_table] == []


@pytest.mark.parametrize("function", ["class tercet.Agent", "tercet.open_runtime"])
def test_every_option_is_in_the_page_on_configuration(function):
    options = re.findall(r"(\w+)=", re.search(rf"^{function}\(.*", SURFACE, re.M)[0])
    text = (ROOT / "docs/configuration.md").read_text()
    assert [option for option in options if option != "agents" and not row(text, option)] == []


def test_the_readmes_figures_are_those_of_the_page_on_performance():
    table = [line for line in (ROOT / "README.md").read_text().split("## ")[1].splitlines() if line.startswith("|")]
    figures = {cell.strip() for line in table for cell in line.split("|")[2:] if re.fullmatch(r" [\d.,]+ ", cell)}
    assert figures
    assert figures <= set(re.findall(r"\d[\d.,]*", (ROOT / "docs/performance.md").read_text()))
