"""Blanks the secrets in a task file by position, so that no way of quoting them matters."""

import re
from collections.abc import Iterator

from stoker.spec.node import Node
from stoker.spec.sensitive import is_sensitive
from stoker.spec.yaml_tree import parse_documents


def mask_source(source: str, secret_names: set[str], mask: str) -> tuple[str, dict[str, set[str]]]:
    """The text, still valid YAML, and the values taken out of it by variable name."""
    spans = set()
    taken: dict[str, set[str]] = {}
    for document in parse_documents(source, "the task file"):
        for name, node, is_secret in _variables(document):
            if not isinstance(node.value, str) or not node.value or node.is_null:
                continue
            if is_secret or name in secret_names or is_sensitive(name, node.value):
                spans.add(node.span)
                taken.setdefault(name, set()).add(node.value)
        spans |= {node.span for node in _pod_env_values(document) if not node.is_null}

    pieces, position = [], 0
    for start, end in sorted(spans):
        written = source[start:end]
        anchor = re.match(r"(?:!\S*\s+)?(&[\w-]+)", written)
        pieces += [source[position:start], f"{anchor[1]} {mask}" if anchor else mask]
        position = start + len(written.rstrip())  # a block scalar takes in its last line break
    text = "".join([*pieces, source[position:]])

    def commented_out(match: re.Match[str]) -> str:
        hide = match[2] in secret_names or is_sensitive(match[2], match[3])
        return match[1] + mask if hide else match[0]

    return re.sub(r"(#[ \t]*([A-Z][A-Z0-9_]*):[ \t]+)([^\s#]+)", commented_out, text), taken


def _pairs(node: Node) -> list[tuple[str, Node]]:
    """Also those that were merged in and then overridden: they are still in the text."""
    return [*node.value.items(), *node.shadowed] if isinstance(node.value, dict) else []


def _variables(document: Node) -> Iterator[tuple[str, Node, bool]]:
    for section, variables in _pairs(document):
        if section in ("envs", "secrets"):
            for name, node in _pairs(variables):
                yield name, node, section == "secrets"


def _pod_env_values(node: Node) -> Iterator[Node]:
    for item in node.value if isinstance(node.value, list) else ():
        yield from _pod_env_values(item)
    for key, child in _pairs(node):
        if key == "env" and isinstance(child.value, list):
            for entry in child.value:
                for field, value in _pairs(entry):
                    if field == "value" and isinstance(value.value, str) and value.value:
                        yield value
        else:
            yield from _pod_env_values(child)
