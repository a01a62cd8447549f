"""One module per command. Each parses its options, runs a job and prints the result."""
