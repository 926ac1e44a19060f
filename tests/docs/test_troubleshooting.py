"""The troubleshooting page, against the messages in the source."""

import ast
import re

import ftrt.errors
from tests.docs.pages import ROOT, Page

EXCEPTIONS, _, MESSAGES = Page("troubleshooting.md").text.partition("## Starting")
QUOTES = [
    quote
    for cell in re.findall(r"^\| (`.*?`) \|", MESSAGES, re.MULTILINE)
    for quote in re.findall(r"`(.*?)`", cell)
]
TREES = [ast.parse(path.read_text()) for path in ROOT.glob("ftrt/**/*.py")]


def text_of(node):
    """A string literal, with an ellipsis for each part that varies."""
    if isinstance(node, ast.JoinedStr):
        return "".join(text_of(part) or "…" for part in node.values)
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return re.sub(r"%[.\d]*[sdrfg]", "…", node.value)
    return ""


def strings(node):
    if not (isinstance(node, ast.Expr) and text_of(node.value)):  # docstrings are no messages
        yield text_of(node)
        for child in ast.iter_child_nodes(node):
            yield from strings(child)


def warnings():
    for node in (node for tree in TREES for node in ast.walk(tree)):
        if isinstance(node, ast.Call) and node.args and (text := text_of(node.args[0])):
            is_logged = re.search(r"(?i)warn|logger\.(error|exception)", ast.unparse(node.func))
            if is_logged or text.startswith("warning:"):
                yield text


def test_every_quoted_message_is_in_the_source():
    source = "\n".join(text for tree in TREES for text in strings(tree))
    assert len(QUOTES) > 200
    assert [quote for quote in QUOTES if quote not in source] == []


def test_every_warning_is_quoted():
    """Those with no words of their own pass on a message that is made elsewhere."""
    worded = [text for text in warnings() if len(re.findall(r"[a-z]+", text)) > 2]
    assert len(worded) > 50
    assert [text for text in worded if not any(quote in text for quote in QUOTES)] == []


def test_every_public_exception_is_explained():
    public = {name for name, value in vars(ftrt.errors).items() if isinstance(value, type)}
    assert public == set(re.findall(r"^\| `(\w+)` \|", EXCEPTIONS, re.MULTILINE))
