"""Each subcommand is the function of its name in the module of its name."""
