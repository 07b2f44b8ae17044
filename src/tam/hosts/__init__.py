"""A pretrained model's insides: the table of architectures, the swap, extension and export."""
