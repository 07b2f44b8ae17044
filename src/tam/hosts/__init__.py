"""Code that works inside a pretrained base model: attention swap, context extension, export."""
