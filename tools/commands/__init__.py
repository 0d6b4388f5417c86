"""One module for each subcommand, which defines the function of the same name."""
