"""The files that ship in configs/, found by name, and the `extends` key that starts from one."""

from importlib import resources
from typing import Any

from shardflow.settings.errors import nearest
from shardflow.settings.files import Document, parse_document

_CONFIGS = resources.files("shardflow") / "configs"


def preset_names(folder: str) -> list[str]:
    files = (_CONFIGS / folder).iterdir()
    return sorted(file.name.removesuffix(".yaml") for file in files if file.name.endswith(".yaml"))


def preset(folder: str, name: str) -> Document:
    return parse_document((_CONFIGS / folder / f"{name}.yaml").read_bytes(), f"configs/{folder}/{name}.yaml")


def apply_extends(document: Document, folder: str) -> None:
    """Lay the document over the preset that its `extends` names, if it has that key."""
    if isinstance(document.data, dict) and "extends" in document.data:
        base, names = str(document.data.pop("extends")).strip().lower(), preset_names(folder)
        if base not in names:
            raise document.error(("extends",), f"there is no preset {base!r}. {nearest(base, names)}")
        document.data = _overlaid(preset_with_bases(folder, base).data, document.data)


def preset_with_bases(folder: str, name: str) -> Document:
    document = preset(folder, name)
    apply_extends(document, folder)
    return document


def _overlaid(base: Any, changes: Any) -> Any:
    """Mappings merge by key, null removes a key, and anything else replaces."""
    if not isinstance(base, dict) or not isinstance(changes, dict):
        return changes
    merged = base | {key: _overlaid(base.get(key), value) for key, value in changes.items()}
    return {key: value for key, value in merged.items() if value is not None or key not in base}
