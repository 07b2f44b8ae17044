"""The command line itself, and the settings behind it."""

import os

import pytest

import runs
from eval import evaluator
from eval.base import Evaluator, Result, Scores, Table, View
from eval.core.registry import COMMANDS, TASKS, class_of, settings_of
from eval.core.settings import ModelSettings

HEAVY = {"torch", "transformers", "lightning", "matplotlib", "scipy"}
ANSWER_ALL = """
import sys
from eval import cli
from eval.core.registry import COMMANDS, TASKS
for name in TASKS | COMMANDS:
    for flag, status in (("--help", 0), ("--no_such_flag", 2)):
        try:
            cli.main([name, flag])
        except SystemExit as stop:
            assert stop.code == status, (name, flag)
print(*sys.modules)
"""


def test_help_and_a_mistyped_flag_wait_for_no_large_library():
    *helps, modules = runs.check(runs.python("-c", ANSWER_ALL)).splitlines()
    assert sum(line.startswith("usage:") for line in helps) == len(TASKS | COMMANDS)
    assert not HEAVY & set(modules.split())


@pytest.mark.parametrize("name", TASKS | COMMANDS)
def test_the_flags_are_those_of_the_class_that_runs(name):
    cls, settings = class_of(name), settings_of(name)
    assert issubclass(cls, settings)
    assert cls.__dataclass_fields__ == settings.__dataclass_fields__


@pytest.mark.parametrize("task", TASKS)
def test_every_headline_metric_is_declared(task):
    cls = class_of(task)
    assert cls.task == task
    assert cls.headline
    assert set(cls.headline) <= cls.declared.keys()


def test_a_tilde_is_the_home_folder_in_paths_and_nowhere_else(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    settings = ModelSettings(model=["~/a", "org/b"], host="~/c", revision="~")
    assert settings.model == [os.path.join(tmp_path, "a"), "org/b"]
    assert (settings.host, settings.revision) == (os.path.join(tmp_path, "c"), "~")
    assert evaluator("perplexity", data="~").data == str(tmp_path)


def test_an_evaluator_may_present_in_one_step_or_in_two():
    table = Table("Ones", ["n"], [[1]])

    class InOne(Evaluator):
        def score(self, model, tokenizer, journal):
            return Result(metrics={"x": 1}, n=1, data="", tables=[table])

    class InTwo(Evaluator):
        def score(self, model, tokenizer, journal):
            return Scores(metrics={"x": 1}, n=1, data="")

        def present(self, scores):
            return View(tables=[table])

    assert InOne(limit=1).run(None, None) == InTwo(limit=1).run(None, None)
