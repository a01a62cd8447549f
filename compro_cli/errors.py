"""Errors that users can correct. Each message names the parameter or file, its value and the remedy."""


class ComproError(Exception):
    """The job cannot run."""


class OptionError(ComproError, ValueError):
    """An option or an argument has an invalid value."""


class RowError(ComproError):
    """One row or image is invalid. The job continues with the others."""
