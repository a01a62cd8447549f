"""The stored formats of checkpoints and bundles: file names, JSON keys and tensor names."""
