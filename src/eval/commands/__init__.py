"""The subcommands that are not tasks, and what runs a task from the command line."""
