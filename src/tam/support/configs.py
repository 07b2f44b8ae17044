"""Reads YAML configs, with limits on their size and nesting."""

from pathlib import Path
from typing import Any

import yaml

from tam.support.errors import TamError
from tam.support.files import MAX_NESTING, check_nesting, read_text, too_deep

MAX_BYTES, MAX_VALUES = 2**20, 100_000


def read_yaml(path: str) -> dict[str, Any]:
    """Read one YAML file's settings. `1e-4` stays a string until the parser applies its types."""
    text = read_text(path, MAX_BYTES)
    try:
        content = yaml.load(text, Loader=_UniqueKeys)
    except RecursionError:
        raise too_deep(path) from None
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else path
        raise TamError(f"{place}: not valid YAML ({getattr(error, 'problem', error)}).") from None
    if not isinstance(content, dict):
        raise TamError(f"{path} must hold settings as `name: value` lines.")
    check_nesting(content, path, MAX_VALUES)
    return content


def inlined(content: Any, folder: Path, within: tuple[Path, ...] = ()) -> Any:
    """Replace each name of a YAML file, relative to `folder`, with that file's settings."""
    if isinstance(content, dict):
        return {name: inlined(value, folder, within) for name, value in content.items()}
    if isinstance(content, list):
        return [inlined(value, folder, within) for value in content]
    is_name = isinstance(content, str) and content.endswith((".yaml", ".yml"))
    if not is_name or not (path := (folder / Path(content).expanduser()).resolve()).is_file():
        return content
    if path in within or len(within) > MAX_NESTING:
        raise TamError(f"{path} names itself, directly or through other configs.")
    return inlined(read_yaml(str(path)), path.parent, (*within, path))


def read_config(path: str) -> dict[str, Any]:
    return inlined(read_yaml(path), Path(path).expanduser().parent)


class _UniqueKeys(yaml.SafeLoader):
    """A YAML loader that refuses a repeated key, which would silently replace the first."""

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        super().flatten_mapping(node)
        if len(node.value) > MAX_VALUES:
            raise yaml.MarkedYAMLError(problem=f"it merges over the limit of {MAX_VALUES:,} values")

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"{key.value!r} is set twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)
