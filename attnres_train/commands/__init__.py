"""One module a command. Each imports its work late, so that `--help` and bad input answer at once."""
