"""The manual's code runs, its commands parse, its links resolve, and its names are the product's."""

import contextlib
import functools
import inspect
import itertools
import re
import shlex
from pathlib import Path

import click
import numpy as np
import pytest
from markdown_it import MarkdownIt
from safetensors.numpy import save_file

import tensorrelay as tr
from tensorrelay._api import devices
from tensorrelay._client.request import Wanted
from tensorrelay.cli import main
from tensorrelay.numpy import _base
from tests.support.cuda import importing

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), *sorted(ROOT.glob("deploy/**/*.md"))]
Executor = tr.Executor


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


@functools.cache
def parsed(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def blocks(page, *languages):
    return [token for token in parsed(page) if token.type == "fence" and token.info in languages]


def inline(page, *kinds):
    return [child for token in parsed(page) for child in token.children or () if child.type in kinds]


def spans(page):
    return [span.content for span in inline(page, "code_inline")]


def links(page):
    """Each as a path and an anchor."""
    targets = [each.attrs.get("href") or each.attrs["src"] for each in inline(page, "link_open", "image")]
    local = [target.partition("#") for target in targets if "://" not in target]
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in local]


def anchors(page):
    headings = [text for tag, text in itertools.pairwise(parsed(page)) if tag.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.content.lower()).replace(" ", "-") for heading in headings}


class Lent(Executor):
    """Outlives its blocks, since a start costs seconds."""

    def close(self):
        self.synchronize().result(timeout=60)

    def __exit__(self, *_):
        devices.leave(self._stream)
        self.close()

    async def __aexit__(self, *_):
        devices.leave(self._stream)
        await self.synchronize()


@pytest.fixture(scope="module")
def lend(cluster):
    """Stands in for `Executor`. It checks where the workers are wanted, and gives one or two on the CPU."""
    with contextlib.ExitStack() as ending:

        @functools.cache
        def started(count):
            executor = Lent(count, device="cpu")
            ending.callback(Executor.close, executor)
            return executor

        def lend(*args, **kwargs):
            given = inspect.signature(Executor).bind(*args, **kwargs).arguments
            placing = given.keys() & inspect.signature(Wanted.checked).parameters
            Wanted.checked(**{name: given[name] for name in placing})
            return started(1 if given.get("workers") == 1 else 2)

        yield lend


@pytest.fixture
def _readers_folder(tmp_path, monkeypatch):
    """Small stand-ins for the files that the examples name."""
    monkeypatch.chdir(tmp_path)
    rows = np.random.default_rng(0).standard_normal((200, 16), np.float32)
    np.save("corpus.npy", rows)
    np.save("queries.npy", rows[:3])
    save_file({"embeddings.word_embeddings.weight": rows}, "model.safetensors")


@each([page for page in PAGES if blocks(page, "python")])
@pytest.mark.usefixtures("_readers_folder")
@pytest.mark.slow
def test_a_pages_python_runs_as_one_program_and_its_assertions_hold(page, lend, monkeypatch):
    monkeypatch.setattr(tr, "Executor", lend)
    monkeypatch.setattr(_base, "_default_stream", lambda: lend()._stream)
    names = {"__name__": "__main__"}
    with importing(np):
        for block in blocks(page, "python"):
            # Padded, so that a traceback gives the line of the page.
            exec(compile("\n" * (block.map[0] + 1) + block.content, page, "exec"), names)


def commands(lines):
    """The arguments of each `tensorrelay` that starts a line, a job or a part of a pipeline."""
    start = r"(?:^|^\$ |-- |&& |\| )(?:\w+=\S+ )*(?:\S*/)?tensorrelay ([^|&>]*)"
    return [shlex.split(words, comments=True) for line in lines for words in re.findall(start, line.strip())]


def parse(words):
    """As click would, short of running anything."""
    command, context = main, None
    with contextlib.suppress(click.exceptions.Exit):  # As after --help.
        while isinstance(command, click.Group) and words and not words[0].startswith("-"):
            context = click.Context(command, context, **command.context_settings)
            _, command, words = command.resolve_command(context, words)
        command.make_context(command.name, words, context)


@each(PAGES)
def test_command_lines_parse(page):
    scripts = "".join(block.content for block in blocks(page, "sh", "console")).replace("\\\n", " ")
    for words in commands(scripts.splitlines()):
        parse(words)
    # Prose may name a command without its arguments, and puts optional ones in brackets.
    for words in commands(re.sub(r"[][]", "", span) for span in spans(page)):
        with contextlib.suppress(click.MissingParameter, click.exceptions.NoArgsIsHelpError):
            parse(words)


@pytest.mark.parametrize(
    "line",
    [
        "tensorrelay run serch",
        "$ A=1 .venv/bin/tensorrelay run search --tops 3  # a comment",
        "ray job submit -- tensorrelay run heat --device tpu | tee log",
    ],
)
def test_a_wrong_command_line_is_noticed(line):
    (words,) = commands([line])
    with pytest.raises(click.UsageError, match=r"serch|tops|tpu"):
        parse(words)


@each(PAGES)
def test_links_and_anchors_resolve(page):
    broken = [
        (path, anchor)
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert not broken


@each(PAGES)
def test_the_source_files_that_a_page_names_exist(page):
    folders = ROOT, ROOT / "executor/tensorrelay", ROOT / "workers/tensorrelay_workers"
    named = [span for span in spans(page) if re.fullmatch(r"(\w+/)+[\w*]+\.(py|c|h|cuh?)", span)]
    assert not [name for name in named if not any(any(folder.glob(name)) for folder in folders)]


def test_the_readme_links_to_every_page():
    assert set(PAGES[1:]) <= {path for path, _ in links(PAGES[0])}


def test_the_op_reference_lists_every_public_name():
    public = {*tr.__all__, *(f"ex.{name}" for name in dir(Executor) if not name.startswith("_"))}
    listed = re.findall(r"(?m)(?:tr\.|^|(?=ex\.))((?:ex\.)?\w+)", "\n".join(spans(ROOT / "docs/ops.md")))
    assert not public - set(listed)


@each(PAGES)
def test_the_names_and_keywords_in_the_text_exist(page):
    for span in spans(page):
        for owner, name, arguments in re.findall(r"(?<![\w./])(tr|ex|token)\.(\w+)(?:\(([^()]*)\))?", span):
            member = getattr({"tr": tr, "ex": Executor, "token": tr.Token}[owner], name)
            if keywords := re.findall(r"(\w+)=(?!=)", arguments):
                inspect.signature(member).bind_partial(**dict.fromkeys(keywords))
