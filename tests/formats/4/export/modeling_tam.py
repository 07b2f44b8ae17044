"""Loads this folder as a converted model. Needs the package toroidal-attention."""

from tam.hosts.export import exported_classes

ToroidalConfig, ToroidalForCausalLM = exported_classes("llama", __name__)
