"""Code that all subcommands share: the registry, settings, journal, statistics and result files."""
