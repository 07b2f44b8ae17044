"""What every subcommand rests on: the registry, settings, the journal, statistics, result files."""
