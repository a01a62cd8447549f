"""One job per command, from input files to output files."""
