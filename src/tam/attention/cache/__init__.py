"""Where the keys that were read are kept, and in which rotation."""
