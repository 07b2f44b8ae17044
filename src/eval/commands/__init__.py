"""The subcommands that are not tasks, and the code that runs a task from the command line."""
