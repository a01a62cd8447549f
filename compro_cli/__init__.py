"""Batch controllable image captioning."""

from compro_cli.environment import set_environment_defaults

# The command, the API, worker processes and Ray actors all import this package before its dependencies.
set_environment_defaults()
