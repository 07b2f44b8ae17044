"""Checks that a cma.csv, an SAE or a surgery plan was made for the model in use."""

import re
import warnings
from collections.abc import Mapping
from pathlib import Path

from transformers import PreTrainedModel

from tam.hosts.architectures import ORIGIN
from tam.models.fingerprint import difference
from tam.models.identity import HOST, host_identity, identity
from tam.support.errors import TamError


def same_name(first: str, second: str) -> bool:
    """Say whether two hub ids or folders end in one name. SAELens calls GPT-2 "gpt2-small"."""
    ends = (re.sub("[^a-z0-9]", "", Path(name).name.lower()) for name in (first, second))
    return len({"gpt2" if end == "gpt2small" else end for end in ends}) == 1


def made_on(model: PreTrainedModel) -> dict[str, str]:
    """Return the facts about a model that a CSV, an SAE or a plan records."""
    is_export = hasattr(model.config, ORIGIN)  # its weights may differ from the base model's
    return identity(model) | host_identity(model) | ({"export": "yes"} if is_export else {})


def _host_facts(recorded: Mapping[str, str]) -> dict[str, str]:
    return {name.removeprefix(HOST): x for name, x in recorded.items() if name.startswith(HOST)}


def check_identity(recorded: Mapping[str, str], model: PreTrainedModel, path: str) -> None:
    """Raise or warn if a file was made for another model. Unrecorded facts are not checked."""
    actual = made_on(model)
    differs = {name for name in actual if recorded.get(name, actual[name]) != actual[name]}
    if differs & {"shape", "weights"}:
        raise TamError(
            f"{path} was made for another model, {recorded.get('model', 'of other weights')}, not "
            f"for {actual['model']}. Make it again with this --model."
        )
    ours, theirs = _host_facts(actual), _host_facts(recorded)
    comparable = bool(ours) and theirs.keys() == ours.keys()
    if comparable and (found := difference(theirs, ours)):
        raise TamError(
            f"{path} was made for another model, {recorded.get('model')} as it was then: "
            f"{actual['model']} has {found}. Make it again with this --model."
        )
    is_same = comparable and "export" not in {*actual, *recorded}
    if "model" in differs and not is_same and not same_name(recorded["model"], actual["model"]):
        warnings.warn(
            f"{path} was made for {recorded['model']}. {actual['model']} has the same embedding, "
            "but its other weights may differ.",
            stacklevel=2,
        )
    if "torus" in differs:
        warnings.warn(
            f"{path} was made for this host with other converted layers. Heads and features may "
            "have moved since.",
            stacklevel=2,
        )
