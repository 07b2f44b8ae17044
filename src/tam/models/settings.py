"""The dtype and quantisation choices. They need no torch, so `--help` can list them quickly."""

from typing import Literal

DType = Literal["auto", "float32", "bfloat16", "float16"]
Quantize = Literal["4bit", "8bit"]
