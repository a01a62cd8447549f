"""The location of the user's cache."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

import platformdirs

from compro_cli.storage.files import hash_file_contents


def get_cache_directory() -> Path:
    return platformdirs.user_cache_path("compro")


@cache
def hash_package_sources(*package_names: str) -> str:
    """Hash the source files of packages without importing them, for the key of what they export to the cache."""
    paths: list[Path] = []
    for name in package_names:
        spec = find_spec(name)
        assert spec is not None and spec.origin is not None
        paths += sorted(Path(spec.origin).parent.glob("*.py"))
    return hash_file_contents(paths)[:8]
