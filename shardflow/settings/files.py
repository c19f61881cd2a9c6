"""Reads and checks users' files of settings, in YAML or JSON, and in the encodings that editors and shells write."""

import contextlib
import copy
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import hjson

from shardflow.errors import UsageError
from shardflow.findings import Code, Finding
from shardflow.settings.errors import explain, path_in
from shardflow.settings.yaml_values import MAX_DEPTH, KeyPath, Mark, YamlError, parse_yaml
from shardflow.storage.urls import find_file
from shardflow.text import MIB, decode_text, format_path, format_size

Model = TypeVar("Model")

#: The newest `format_version` of users' files. A file that states none has version 1.
FORMAT_VERSION = 1
MAX_BYTES = 16 * MIB
_PROBLEMS_SHOWN = 10
_STRING_COMMENT_OR_TAB = re.compile(r'"(?:[^"\\\n]|\\.)*"|(?<![^\s,{\[])(?://[^\n]*|/\*(?s:.*?)\*/)|\t')


class Document:
    """A parsed file. `data` holds plain values, and errors name the line of the key at fault."""

    def __init__(self, name: str, data: Any, text: str = "", marks: dict[KeyPath, Mark] | None = None) -> None:
        self.name, self.data, self._text, self._marks = name, data, text, marks

    def _mark(self, path: KeyPath) -> Mark | None:
        if self._marks is None:  # The JSON parser gives no line numbers, so they are found only for an error.
            self._marks = {}
            with contextlib.suppress(YamlError):
                self._marks = parse_yaml(_json_as_yaml(self._text))[1]
        return self._marks.get(path)

    def where(self, path: KeyPath = ()) -> str:
        """The file, and the line of this key or else of the nearest one above it."""
        marks = (self._mark(path[:length]) for length in range(len(path), 0, -1))
        mark = next(filter(None, marks), None)
        return f"{self.name}, line {mark.line}" if mark else self.name

    def error(self, path: KeyPath, problem: str) -> UsageError:
        return UsageError(f"{self.where(path)}: {format_path(path)}{': ' if path else ''}{problem}")

    def refuse(self, problems: Mapping[KeyPath, str]) -> None:
        """Report every problem at once, if there is any."""
        lines = [f"{self.where(path)}: {text}" for path, text in list(problems.items())[:_PROBLEMS_SHOWN]]
        if len(problems) > len(lines):
            lines.append(f"... and {len(problems) - len(lines):,} more.")
        if lines:
            raise UsageError("\n".join(lines))

    def validate(self, model: type[Model], context: Any = None) -> Model:
        """The data as a pydantic model, or any type that pydantic can check. Give models `extra="forbid"`."""
        import pydantic

        self._check_version()
        adapter, data = pydantic.TypeAdapter(model), self.data
        try:
            try:
                checked = adapter.validate_python(data, context=context)
            except pydantic.ValidationError as error:
                data = self._with_numbers_as_text(error.errors())
                checked = adapter.validate_python(data, context=context)
        except pydantic.ValidationError as error:
            self.refuse(explain(model, data, error.errors()))
            raise
        # Pydantic takes true for 1.
        numbers = dict(scalars(adapter.dump_python(checked, by_alias=True, warnings=False)))
        truths = (path for path, value in scalars(data) if isinstance(value, bool))
        wrong = (path for path in truths if type(numbers.get(path)) in (int, float))
        self.refuse({path: f"{format_path(path)} must be a number, not true or false." for path in wrong})
        return checked

    def _check_version(self) -> None:
        """Refuse a file for a newer release. This comes first, since its keys may be unknown to this one."""
        version = self.data.get("format_version") if isinstance(self.data, dict) else None
        if re.fullmatch("[0-9]{1,9}", str(version)):
            version = self.data["format_version"] = int(str(version))
            if version > FORMAT_VERSION:
                raise self.error(("format_version",), f"this is version {version}. Upgrade shardflow to read it.")

    def _with_numbers_as_text(self, errors: list[Any]) -> Any:
        """Return the data with numbers as they were spelled wherever text is expected, so `1.10` stays `1.10`."""
        data = copy.deepcopy(self.data)
        for error in errors:
            if error["type"] == "string_type" and type(error["input"]) in (int, float):
                path, holder = path_in(self.data, error), data
                for part in path[:-1]:
                    holder = holder[part]
                if path and holder[path[-1]] == error["input"]:
                    mark = self._mark(path)
                    holder[path[-1]] = mark.text if mark and mark.text else str(error["input"])
        return data


def scalars(data: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    if len(path) > MAX_DEPTH:
        raise RecursionError
    if isinstance(data, dict | list | tuple):
        for key, value in data.items() if isinstance(data, dict) else enumerate(data):
            yield from scalars(value, (*path, key))
    else:
        yield path, data


def read_document(
    url: str, option: str, storage_options: Mapping[str, Any] | None = None, max_bytes: int = MAX_BYTES
) -> Document:
    """Read YAML or JSON, whatever the file is called. `option` says what the file is, as in `--rules`."""
    return parse_document(_read(url, option, storage_options, max_bytes), url)


def parse_document(content: bytes | str, name: str) -> Document:
    text = re.sub(r"\r+\n?", "\n", content if isinstance(content, str) else _decode(content)).lstrip("\ufeff")
    is_json = re.match(r"\s*(//|/\*|[{\[])", text) is not None
    document = _strict_json(text, name) if is_json else None
    if document is None:
        try:
            data, marks = parse_yaml(_json_as_yaml(text) if is_json else text)
        except YamlError as error:
            raise UsageError(
                f"{name}, line {error.line}: not valid {'JSON' if is_json else 'YAML'}: {error}."
            ) from None
        document = Document(name, data, marks=marks)
    if document.data is None:
        raise UsageError(f"{name} is empty.")
    if "\ufffd" in text:  # Bytes that were not UTF-8. They are harmless in a comment.
        for path, value in scalars(document.data):
            if "\ufffd" in f"{path}{value}":
                raise document.error(path, "this is not UTF-8 text. Save the file as UTF-8.")
    return document


def _strict_json(text: str, name: str) -> Document | None:
    """Parse strict JSON quickly. Return None for anything else, which the YAML parser then reads or explains."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(merged := dict(pairs)) < len(pairs):
            raise ValueError
        return merged

    try:
        data = json.loads(text, object_pairs_hook=without_repeats, parse_constant=str)
        for _ in scalars(data):
            pass
    except (ValueError, RecursionError):
        return None
    return Document(name, data, text)


def _json_as_yaml(text: str) -> str:
    """Make loose JSON readable as YAML: blank out its comments and tabs, and decode escaped surrogate pairs."""

    def replace(match: re.Match[str]) -> str:
        if not match[0].startswith('"'):
            return re.sub(r"[^\n]", " ", match[0])
        with contextlib.suppress(ValueError):
            return json.dumps(json.loads(match[0]), ensure_ascii=False).encode().decode()
        return match[0]

    return _STRING_COMMENT_OR_TAB.sub(replace, text)


def _decode(data: bytes) -> str:
    if data[:2].count(0) == 1:  # UTF-16 without a mark
        return data.decode("utf-16-le" if data[0] else "utf-16-be", errors="replace")
    return decode_text(data)


def _read(url: str, option: str, storage_options: Mapping[str, Any] | None, max_bytes: int) -> bytes:
    store, file = find_file(url, storage_options)
    if file is None:
        raise UsageError.of(Finding(Code.MISSING, f"{option}: there is no file {url}.", files=(url,), option=option))
    if file.size > max_bytes:
        size, limit = format_size(file.size), format_size(max_bytes)
        raise UsageError(f"{option}: {url} has {size}, and a file of settings at most {limit}. Is it the right file?")
    return store.read(file, 0, file.size)


def read_settings(url: str, option: str, storage_options: Mapping[str, Any]) -> Any:
    """Read a JSON file as DeepSpeed reads its config: as Hjson, which allows comments."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for key, value in pairs:
            if key in merged:
                raise UsageError(f"{option}: {url} sets {key!r} twice. Remove one of them.")
            merged[key] = value
        return merged

    text = _decode(_read(url, option, storage_options, MAX_BYTES))
    # Without this check Hjson would take YAML for a flat object, and its nested keys would be ignored.
    if not any(line.lstrip().startswith(("{", "[")) for line in text.splitlines()):
        raise UsageError(f"{option}: {url} is not JSON. It must begin with {{ or [.")
    try:
        return hjson.loads(text, object_pairs_hook=without_repeats)
    except (ValueError, IndexError, RecursionError) as error:
        raise UsageError(f"{option}: {url} is not valid JSON: {error}.") from error


def read_file(url: str, options: Mapping[str, Any] | None, max_bytes: int) -> bytes | None:
    """The whole content at an address, or None if there is no such file."""
    store, file = find_file(url, options)
    if file and file.size > max_bytes:
        raise UsageError(f"{url} has {format_size(file.size)}, which is more than can be right here. Check the name.")
    return store.read(file, 0, file.size) if file else None
