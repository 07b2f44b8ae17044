"""`evaluate.py`: one subcommand for each line of the registry."""

import sys
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path

from eval.registry import COMMANDS, TASKS, class_of
from tam.commandline import quiet_libraries, short_errors
from tam.errors import TamError


def main(args: Sequence[str] | None = None) -> None:
    name, *flags = (sys.argv[1:] if args is None else args) or ["--help"]
    script = Path(sys.argv[0]).name if args is None else "evaluate.py"
    with short_errors():
        if name in ("-h", "--help"):
            return print(_usage(script))
        if name not in TASKS and name not in COMMANDS:
            close = get_close_matches(name, [*TASKS, *COMMANDS], n=1)
            advice = f"Did you mean {close[0]}?" if close else f"See `{script} --help`."
            raise TamError(f"There is no task {name!r}. {advice}")
        _run(name, f"{script} {name}", flags)


def _run(name: str, prog: str, flags: list[str]) -> None:
    from eval.models import ModelOptions
    from eval.settings import parse
    from eval.task_command import Output, run_task

    quiet_libraries()
    cls = class_of(name)
    if (positional := getattr(cls, "positional", None)) and flags[:1] and flags[0][0] != "-":
        flags = [f"--{positional}", *flags]
    if name in COMMANDS and not getattr(cls, "takes_model", False):
        return parse(prog, flags, cls)[0].main()
    extra = [Output] if name in TASKS else []
    command, options, *output = parse(prog, flags, cls, ModelOptions, *extra)
    options.overrides_backend = any(flag.startswith("--torus.backend") for flag in flags)
    if name in TASKS:
        run_task(command, options, *output)
    else:
        command.main(options)


def _usage(script: str) -> str:
    lines = [f"usage: {script} TASK [flags]    ({script} TASK --help lists a task's flags)"]
    for title, table in (("Evaluate a --model:", TASKS), ("Other commands:", COMMANDS)):
        lines += ["", title, *(f"  {name:<13}{line}" for name, (_, line) in table.items())]
    return "\n".join(lines)
