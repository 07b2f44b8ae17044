"""The two models of a check: the one that was asked for, and its unchanged base model."""

import copy
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from eval.commands.models import ModelOptions
from eval.core.settings import BASELINES
from tam.hosts.architectures import ORIGIN
from tam.hosts.context import known_offsets
from tam.hosts.export import conversions_in
from tam.models.opening import OpenedModel, is_checkpoint, open_host, open_model
from tam.models.scratch import ToroidalLMConfig
from tam.support.errors import TamError


class Side(NamedTuple):
    folder: Path
    options: ModelOptions
    name: str
    source: OpenedModel
    is_given: bool = False  # by --host, so that it may be any model, such as a control


def sides(options: ModelOptions, name: str, folder: Path) -> tuple[Side, Side]:
    """Open the base model and the checked model, in that order, on one device and dtype."""
    own, given = copy.copy(options), None
    if not _is_moved_host(options, name):
        own.host, given = None, options.host
    source = own.open(name)
    host, revision = (given, None) if given else _host_of(name, source, options)
    plain = ModelOptions(
        device=options.device,
        dtype=options.dtype,
        revision=revision,
        trust_remote_code=options.trust_remote_code,
        attention=options.trusted["attention"],  # the base model may be an export that has it too
    )
    try:
        before = Side(folder / "before", plain, host, plain.open(host), is_given=bool(given))
    except TamError as error:
        if given:
            raise TamError(f"--host: {error}") from error
        raise TamError(f"{name} needs its host (--host, if it has moved). {error}") from error
    return before, Side(folder / "after", own, name, source)


def _is_moved_host(options: ModelOptions, name: str) -> bool:
    """Say whether `--host` is the new path of a checkpoint's base model, not another model."""
    if options.host is None or not is_checkpoint(name) or is_checkpoint(options.host):
        return False
    for host in (options.host, None):
        with suppress(TamError):
            open_model(name, host=host, **options.trusted)
            return host is not None
    return True  # so that the error names what was given


def with_a_window(before: Side) -> Side | None:
    """Return the base model with a sliding window and attention sinks, or None if it takes none.

    Past its context length a base model collapses, and any broken model would beat it. Within that
    length, the window changes nothing.
    """
    options = copy.copy(before.options)
    options.sliding_window = known_offsets(before.source.config) - 1
    with suppress(TamError):  # it has converted layers, or no rotary positions
        return before._replace(options=options, source=options.open(before.name))
    return None


def _host_of(name: str, source: OpenedModel, options: ModelOptions) -> tuple[str, str | None]:
    if isinstance(source.config, ToroidalLMConfig):
        raise TamError(f"{name} was trained from scratch, and has no host. Use compare.")
    if is_checkpoint(name):
        return source.name, source.revision
    if recorded := getattr(source.config, ORIGIN, None):
        host = open_host(recorded, name, options.trust_remote_code)
        return host.name, host.revision
    if conversions_in(source.config):
        raise TamError(f"The export {name} does not say which host it came from. Give --host.")
    changes = options.given("layers", "extend", "surgery", "quantize", *BASELINES)
    if not changes and not options.bfloat16_linear:
        raise TamError(
            f"{name} is its own host, so nothing has changed. Give a checkpoint or an export, a "
            "flag such as --extend, or the model to compare it with as --host."
        )
    return source.name, source.revision
