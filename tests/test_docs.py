"""What the docs tell a reader to type, follow or open is there."""

import re
import shlex
from functools import cache
from pathlib import Path
from string import Template

import pytest

import tiny
from eval.cli import parse_command
from runs import ROOT
from tam.training import cli as train_cli

PAGES = [
    *(ROOT / name for name in ("README.md", "RESULTS.md", "checkpoints/README.md")),
    *sorted((ROOT / "docs").rglob("*.md")),
]
FENCED = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)
SCRIPT = r"python (?:evaluate|train)\.py\s"
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@cache
def read(page: Path) -> str:
    return page.read_text(encoding="utf-8")


def commands_in(text: str) -> list[list[str]]:
    """Fenced, indented and inline ones, with continued lines joined and variables filled in."""
    variables = dict(re.findall(r'^(\w+)="(.*?)"', text, re.MULTILINE))
    lines = re.findall(rf"`({SCRIPT}[^`]*)`|({SCRIPT}.*)", text.replace("\\\n", " "))
    typed = (Template(inline or whole).substitute(variables) for inline, whole in lines)
    return [shlex.split(command, comments=True) for command in typed]


def commands_of(script: str) -> list[str]:
    found = (words for page in PAGES for words in commands_in(read(page)))
    return sorted({shlex.join(words[2:]) for words in found if words[1] == script})


def links_in(page: Path) -> list[str]:
    targets = re.findall(r"\]\(<?([^)>]+)>?\)", FENCED.sub("", read(page)))
    return [target for target in targets if "://" not in target]


def anchors_in(page: Path) -> set[str]:
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def paths_in(page: Path) -> list[str]:
    return re.findall(r"(?<![\w/])(?:src|tests|configs|docs)/[\w./-]*[\w/]", read(page))


def test_commands_are_found_however_they_are_written():
    text = (
        '```\nA="--x 1"  # set\npython train.py fit $A \\\n    --y 2  # why\n```\n'
        "    python evaluate.py indented\n\nRun `python evaluate.py inline\n--z` now."
    )
    assert [words[2:] for words in commands_in(text)] == [
        ["fit", "--x", "1", "--y", "2"],
        ["indented"],
        ["inline", "--z"],
    ]


def test_there_is_plenty_to_check():
    assert len(commands_of("evaluate.py")) >= 25
    assert len(commands_of("train.py")) >= 8
    assert sum(len(links_in(page)) for page in PAGES) >= 40
    assert sum(len(paths_in(page)) for page in PAGES) >= 30


@pytest.mark.parametrize("command", commands_of("evaluate.py"))
def test_every_evaluate_command_parses(command):
    name, *flags = shlex.split(command)
    if "--help" in flags:
        with pytest.raises(SystemExit, match=r"^0$"):
            parse_command(name, f"evaluate.py {name}", flags)
    else:
        parse_command(name, f"evaluate.py {name}", flags)


@pytest.mark.parametrize("command", commands_of("train.py"))
def test_every_train_command_parses(command, monkeypatch):
    monkeypatch.chdir(ROOT)
    stop = [] if ".help" in command else ["--print_config"]
    with pytest.raises(SystemExit, match=r"^0$"):
        train_cli.main([*shlex.split(command), *stop])


@pytest.mark.parametrize("flag", ["--model.torus.dpeth=2", "--model.lm_steps=many"])
def test_printing_a_config_checks_its_flags(flag, refusal):
    config = ROOT / "configs/quickstart.yaml"
    refusal(train_cli.main, "fit", "--config", config, flag, "--print_config")


@each_page
def test_every_link_and_anchor_resolves(page):
    for link in links_in(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_in(target), link


@each_page
def test_every_named_path_exists(page):
    assert [path for path in paths_in(page) if not (ROOT / path).exists()] == []


def test_every_page_and_figure_is_linked():
    linked = {(p.parent / link.partition("#")[0]).resolve() for p in PAGES for link in links_in(p)}
    files = (path for kind in ("md", "png") for path in (ROOT / "docs").rglob(f"*.{kind}"))
    assert {path.resolve() for path in files} <= linked


def test_the_example_task_runs():
    [source] = re.findall(r"```python\n(.*?)```", read(ROOT / "docs/adding.md"), re.DOTALL)
    exec(source, example := {"__name__": __name__})
    task = example["Counting"](starts=3)
    result = task.run(tiny.model(), tiny.tokenizer())
    assert result.metrics["loss"] > 0
    assert len(task.pairs(result.samples)["loss"]) == result.n == 3


def test_the_quick_tests_touch_every_folder():
    lines = read(ROOT / "tests/quick.txt").splitlines()
    paths = [ROOT / line.partition("::")[0] for line in lines if not line.startswith("#")]
    touched = {path.parent if path.is_file() else path for path in paths}
    assert touched == {path.parent for path in (ROOT / "tests").rglob("test_*.py")}
