"""The entry point of `python -m compro_cli`."""

from compro_cli.commands.app import main

if __name__ == "__main__":  # Spawned worker processes also import this module.
    main()
