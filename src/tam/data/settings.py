"""The choices that flags offer for data. `--help` reads this, so it imports no numpy."""

from typing import Literal

Kind = Literal["periodic", "sinusoidal", "multikey", "multihop"]
