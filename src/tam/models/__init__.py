"""Opens, checks and loads the model that a command names: a hub id, a folder or a checkpoint."""
