"""Reads YAML and JSON files into plain values."""

import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from sidecar.errors import ConfigError
from sidecar.text import human_size

MAX_FILE_BYTES = 4 << 20
SUFFIXES = (".yaml", ".yml", ".json")
MAX_DEPTH = 64
# With aliases, a small file can expand to any number of values, and to any amount of text.
MAX_VALUES, MAX_EXPANDED_BYTES = 500_000, 16 << 20
# Leaving one of these blank by mistake must not turn a protection off.
_NEVER_BLANK = ("token", "token_file", "shared_key", "tls", "ca", "when", "unless", "exempt")
_VARIABLE = re.compile(r"(\$?)\$\{(?:env:)?([A-Za-z_][A-Za-z0-9_]*)(?::-([^}]*)|([^}]*))\}")

# The group is a comment of the kind that JavaScript has, outside any quotes.
_COMMENT = re.compile(rb""""(?:[^"\\]|\\.)*+"?|'[^'\n]*'|#.*|((?<![\w:/])/[/*]|//\s)""")


class _Loader(yaml.SafeLoader):
    """Reads scalars as YAML 1.2 does, so that `no`, `1:30`, `0123` and dates stay text, and refuses repeated keys."""

    yaml_implicit_resolvers = {}

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if isinstance(node, yaml.ScalarNode) and node.tag.endswith(":merge"):  # `<<`, where it is not a key
            return node.value
        try:
            if node.tag.rpartition(":")[2] in ("null", "bool", "int", "float", "str", "seq", "map"):
                return super().construct_object(node, deep)
        except (ValueError, LookupError, TypeError):
            pass
        raise yaml.MarkedYAMLError(
            problem="this tag is not understood here; quote a leading !", problem_mark=node.start_mark
        )

    def construct_scalar(self, node: yaml.ScalarNode | yaml.MappingNode) -> str:
        """YAML may be written as JSON, which escapes an emoji as a pair of surrogates."""
        return super().construct_scalar(node).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(problem="a key must be text; quote it", problem_mark=key.start_mark)
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f'"{key.value}" is given twice', problem_mark=key.start_mark)
            if key.value in _NEVER_BLANK and value.tag.endswith(":null") and not value.value:
                problem = f'"{key.value}" is empty; give it a value, or write null'
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)
            key.tag = key.tag if key.value == "<<" else "tag:yaml.org,2002:str"
        return super().construct_mapping(node, deep)


for _tag, _pattern in {
    "null": "~|null|Null|NULL|",
    "bool": "true|True|TRUE|false|False|FALSE",
    "int": "-?(0|[1-9][0-9]{0,30})",
    "float": r"-?[0-9]+(\.[0-9]+([eE][-+]?[0-9]+)?|[eE][-+][0-9]+)",  # `1e-07` is a number, and `12e34` may be an id
    "merge": "<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$"), None)


def is_config_file(file: Path) -> bool:
    """Kubernetes keeps copies in hidden files."""
    return file.suffix.lower() in SUFFIXES and not file.name.startswith(".")


def config_files(path: Path, is_folder: bool = False) -> list[Path]:
    """Returns the file, or a folder's YAML and JSON files."""
    return sorted(filter(is_config_file, path.iterdir())) if is_folder or path.is_dir() else [path]


def read_document(file: Path) -> dict[str, Any]:
    return parse_document(file, read_bytes(file, MAX_FILE_BYTES, "; split it into a folder of files"))


def read_bytes(file: Path, max_bytes: int, advice: str = "") -> bytes:
    try:
        with file.open("rb") as stream:
            content = stream.read(max_bytes + 1)
    except OSError as error:
        raise ConfigError(f"{file}: {error.strerror}") from None
    if len(content) > max_bytes:
        raise ConfigError(f"{file}: larger than {human_size(max_bytes).replace('.0', '')}{advice}")
    return content


def _comment_lines(content: bytes) -> Iterator[int]:
    return (content.count(b"\n", 0, found.start()) + 1 for found in _COMMENT.finditer(content) if found[1])


def parse_document(
    file: Path, content: bytes, usual_option: str = "tenants", max_bytes: int = MAX_EXPANDED_BYTES
) -> dict[str, Any]:
    """`max_bytes` limits the size that the file would have with its aliases written out."""
    try:
        if file.suffix.lower() == ".json":
            found = [_parse_json(file, content)]
        else:
            found = _parse_yaml(file, content, max_bytes)
    except RecursionError:
        raise ConfigError(f"{file}: nested too deeply") from None
    documents = [document for document in found if document is not None]
    if len(documents) > 1 or not all(isinstance(document, dict) for document in documents):
        raise ConfigError(f"{file}: expected one map of options, such as `{usual_option}:`")
    return documents[0] if documents else {}


def _parse_json(file: Path, content: bytes) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise ConfigError(f'{file}: "{key}" is given twice')
        return dict(pairs)

    try:
        document = json.loads(content, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            return None
        is_comment = error.doc.startswith(("//", "/*", "#"), error.pos)
        problem = "JSON has no // or /* or # comments; remove it, or use YAML" if is_comment else error.msg
        raise ConfigError(f"{file}: line {error.lineno}, column {error.colno}: {problem}") from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"{file}: offset {error.start}: not UTF-8 text ({error.reason})") from None
    except ValueError:
        raise ConfigError(f"{file}: a number has too many digits") from None
    level = [document]
    for _ in range(MAX_DEPTH):
        lists = [item for each in level if isinstance(each, list) for item in each]
        level = lists + [item for each in level if isinstance(each, dict) for item in each.values()]
    if level:
        raise RecursionError
    return document


def _check_expansion(root: yaml.Node, max_bytes: int) -> None:
    """Measures the document as if every alias and merge key were written out, and stops as soon as it is too large."""
    pending, count, size_bytes = [(root, 1)], 0, 0
    while pending:
        node, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise RecursionError
        size_bytes += len(node.value)  # a scalar's characters, or a separator for each item
        if isinstance(node, yaml.CollectionNode):
            count += len(node.value)
            children = itertools.chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
            pending += ((child, depth + 1) for child in children)
        if count > MAX_VALUES or size_bytes > max_bytes:
            limit = f"{MAX_VALUES} values" if count > MAX_VALUES else human_size(max_bytes).replace(".0", "")
            raise yaml.MarkedYAMLError(problem=f"more than {limit}, counting what aliases stand for")


def _parse_yaml(file: Path, content: bytes, max_bytes: int) -> list[Any]:
    """Returns the first two documents that are not empty, since a second is already too many."""
    try:
        nodes = (node for node in yaml.compose_all(content, _Loader) if node.tag != "tag:yaml.org,2002:null")
        documents = []
        for node in itertools.islice(nodes, 2):
            _check_expansion(node, max_bytes)
            documents.append(_Loader("").construct_document(node))
        return documents
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        if "undefined alias" in str(error.problem):  # PyYAML's message could quote a password.
            raise ConfigError(f"{file}: {line}no such anchor; quote a leading *") from None
        hint = " (quote a ${VAR} inside {...} or [...])" if str(error.problem).endswith("but got '{'") else ""
        hint += " (indent with spaces, not tabs)" if "'\\t'" in str(error.problem) else ""
        hint += " (the file has a no-break space in it)" if "\xa0".encode() in content else ""
        if number := next(_comment_lines(content), 0):
            hint += f" (if line {number} has a comment, start it with #, and not with // or /*)"
        raise ConfigError(f"{file}: {line}{error.problem}{hint}") from None
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"{file}: offset {error.position}: not UTF-8 text ({error.reason})") from None
    except (ValueError, OverflowError):
        raise ConfigError(f"{file}: a \\U escape is no character; use single quotes to keep a backslash") from None


def expand(text: str) -> str:
    """Replaces `${VAR}`, `${VAR:-fallback}` and `${env:VAR}` from the environment. `$${VAR}` gives `${VAR}`."""

    def replacement(found: re.Match[str]) -> str:
        escaped, name, fallback, unknown = found.groups()
        if escaped:
            return found[0][1:]
        if unknown:  # Left unexpanded, this could become a token that anyone can guess.
            raise ValueError("a variable is ${VAR} or ${VAR:-fallback}; write $${ for the text ${")
        if fallback is None and name not in os.environ:
            raise ValueError(f"the environment variable {name} is not set")
        return os.environ.get(name) or fallback or ""

    end = text.rfind("}") + 1  # Past this, each `${` would search all the rest of the text in vain.
    return _VARIABLE.sub(replacement, text[:end]) + text[end:]
