"""The values that data flags accept. `--help` imports this module, so it avoids numpy."""

from typing import Literal

Kind = Literal["periodic", "sinusoidal", "multikey", "multihop"]
