"""The KV cache's name in calls and outputs, which transformers changed within our range."""

from dataclasses import fields

from transformers.modeling_outputs import CausalLMOutputWithPast

CACHE = (
    "cache" if "cache" in {f.name for f in fields(CausalLMOutputWithPast)} else "past_key_values"
)
