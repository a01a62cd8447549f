"""Matches a dataset's image names to stored image ids. Either may have leading directories that the other lacks."""

import posixpath
from collections import defaultdict
from collections.abc import Collection, Iterable

from compro_cli.errors import RowError
from compro_cli.tables.image_ids import ImageIdResolver
from compro_cli.tables.messages import format_value


def derive_image_name(file_name: str) -> str:
    """Return `file_name` without its extension, and with forward slashes."""
    return posixpath.splitext(posixpath.normpath(file_name.replace("\\", "/")))[0]


class ImageNameResolver:
    """Resolves names to the non-empty `stored_ids`. Errors refer to them as `source_name`."""

    def __init__(self, stored_ids: Iterable[str], source_name: str) -> None:
        self._ids_by_path_suffix: dict[str, list[str]] = defaultdict(list)
        for image_id in stored_ids:
            for path_suffix in _list_path_suffixes(image_id):
                self._ids_by_path_suffix[path_suffix].append(image_id)
        self._suffix_resolver = ImageIdResolver(self._ids_by_path_suffix, source_name)

    def resolve_name(self, name: str) -> str:
        """Return the id that equals `name`, or the only id that ends with it, or the longest id that ends it."""
        errors = []
        for name_suffix in _list_path_suffixes(name):
            try:
                path_suffix = self._suffix_resolver.resolve_id(name_suffix)
            except RowError as error:
                errors.append(error)
                continue
            candidates = self._ids_by_path_suffix[path_suffix]
            if path_suffix in candidates:
                return path_suffix
            if name_suffix == name and len(candidates) == 1:
                return candidates[0]
            if name_suffix == name:
                raise RowError(f"image {format_value(name)} is ambiguous; expected one of {format_value(candidates)}")
        raise errors[0]


def match_image_names(names: Iterable[str], stored_ids: Collection[str], source_name: str) -> dict[str, str | RowError]:
    """Return {name: stored id, or the error}. Names in different directories never get the same id."""
    resolver = ImageNameResolver(stored_ids, source_name)
    matches: dict[str, str | RowError] = {}
    names_by_id = defaultdict(list)
    for name in dict.fromkeys(names):
        try:
            image_id = resolver.resolve_name(name)
        except RowError as error:
            matches[name] = RowError(str(error))  # Without the traceback, which holds much more memory.
        else:
            matches[name] = image_id
            names_by_id[image_id].append(name)
    for image_id, matched_names in names_by_id.items():
        if len(set(map(posixpath.dirname, matched_names))) > 1:
            conflict = RowError(
                f"the images {format_value(matched_names)} all match {format_value(image_id)} in {source_name}; "
                "pass the directory that their paths are relative to"
            )
            matches |= {name: conflict for name in matched_names if name != image_id}
    return matches


def _list_path_suffixes(path: str) -> list[str]:
    """Return "a/b/c", "b/c" and "c" for "a/b/c"."""
    components = path.split("/")
    return ["/".join(components[start:]) for start in range(len(components))]
