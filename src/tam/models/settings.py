"""The choices that loading offers. This needs no torch, so `--help` can list them at once."""

from typing import Literal

DType = Literal["auto", "float32", "bfloat16", "float16"]


Quantize = Literal["4bit", "8bit"]
