"""Arrange tokens into statements, by tree-sitter-bash's grammar.

It parses an outline of the script, in which each token fills a slot of one width, and any word
but a keyword is a stand-in. A node's position then says which tokens it covers.
"""

import functools
from typing import NamedTuple

import tree_sitter
import tree_sitter_bash

from moeconf.rules.files import BAD_SYNTAX
from moeconf.syntax.limits import Refusal, check_depth
from moeconf.syntax.shell.tokens import Token
from moeconf.syntax.shell.values import Value

_SLOT = 10
_OPENERS = {"if", "then", "elif", "else", "while", "until", "do", "!", "{"}
_CLOSERS = {"fi", "done", "esac", "}"}
_HEADS = {"for", "select", "case", "function"}
_COMPOUND: tuple[str, ...] = (
    "compound_statement",
    "subshell",
    "if_statement",
    "case_statement",
    "for_statement",
)
_COMPOUND += ("c_style_for_statement", "while_statement")
_WORDS = ("word", "redirect", "input", "[[", "((")


class Statement(NamedTuple):
    kind: str
    """A node type of tree-sitter-bash."""
    tokens: list[Token]
    """The words, keywords and operators that are its own."""
    blocks: "list[list[Statement]]"
    """The statements inside it, divided where `then`, `&&` or `||` stands."""
    ends: tuple[Token, Token] | None = None
    """Its first token and its last."""
    redirections: tuple[Token, ...] = ()
    """Those after a compound command."""

    def text(self) -> Value:
        if self.ends is None or self.ends[0].source is None:
            return ()
        return self.ends[0].source.slice(self.ends[0].start, self.ends[1].end)


@functools.cache
def _language() -> tree_sitter.Language:
    return tree_sitter.Language(tree_sitter_bash.language())


def parse(tokens: list[Token]) -> list[list[Statement]]:
    """The outermost statements, line by line."""
    outline = "".join(text.ljust(_SLOT) for text in _outline(tokens)) + "\n"
    root = tree_sitter.Parser(_language()).parse(outline.encode()).root_node
    if root.has_error:
        raise _syntax_error(root, tokens)
    lines: list[list[Statement]] = []
    for statement in _statement(root, tokens, 0).blocks[0]:
        if lines and statement.ends and "\n" not in statement.ends[0].gap:
            lines[-1].append(statement)
        else:
            lines.append([statement])
    return lines


def _outline(tokens: list[Token]) -> list[str]:
    outline: list[str] = []
    first, last, before_last = True, "", ""
    for token in tokens:
        text = token.kind
        if text in ("redirect", "input") and last in (*_CLOSERS, ")"):
            outline.append("")
            continue
        if text == "((" and last == "for":
            text = "((;;))"
        elif text in _WORDS:
            keyword = first and token.text in _OPENERS | _CLOSERS | _HEADS
            keyword |= before_last in _HEADS and token.text in ("in", "do", "{")
            keyword |= last == "((;;))" or (last in _CLOSERS and token.text in _CLOSERS)
            keyword |= first and token.text == "in" and before_last == "w"
            text = token.text if keyword and text == "word" and token.text.isascii() else "w"
            if first and token.text == "time":
                outline.append("")
                continue
        first = text in _OPENERS or text not in ("w", "in", *_HEADS, *_CLOSERS)
        outline.append(text[: _SLOT - 1])
        last, before_last = text, last
    return outline


def _statement(node: tree_sitter.Node, tokens: list[Token], depth: int) -> Statement:
    start = node.start_byte // _SLOT
    last = min((node.end_byte - 1) // _SLOT, len(tokens) - 1)
    if node.type == "command":
        if (first := tokens[start]).text in _CLOSERS | _OPENERS:
            raise Refusal(BAD_SYNTAX, f"bash does not expect {first.text} here", first.location)
        return Statement("command", tokens[start : last + 1], [], (first, tokens[last]))
    check_depth(depth, tokens[start].location if start < len(tokens) else None)
    own: list[Token] = []
    blocks: list[list[Statement]] = [[]]
    children = node.children
    while node.type == "list" and children[0].type == "list":
        children[:1] = children[0].children
    for child in children:
        end = child.start_byte // _SLOT
        if child.is_named and child.child_count:
            blocks[-1].append(_statement(child, tokens, depth + 1))
        elif end < len(tokens) and tokens[end].kind not in (";", "\n"):
            own.append(tokens[end])
            if child.type in ("then", "&&", "||"):
                blocks.append([])
            elif child.type == "&" and blocks[-1]:
                own.pop()
                blocks[-1][-1] = Statement(
                    "background", [], [[blocks[-1][-1]]], blocks[-1][-1].ends
                )
    following = last + 1
    while following < len(tokens) and tokens[following].operator:
        following += 1
    ends = (tokens[start], tokens[following - 1]) if start < len(tokens) else None
    redirections = tokens[last + 1 : following] if node.type in _COMPOUND else []
    return Statement(node.type, own, blocks, ends, tuple(redirections))


def _syntax_error(node: tree_sitter.Node, tokens: list[Token]) -> Refusal:
    while not node.is_error and (faulty := [c for c in node.children if c.has_error]):
        node = faulty[0]
    token = tokens[min(node.start_byte // _SLOT, len(tokens) - 1)]
    what = f"{node.type} is missing" if node.is_missing else "bash cannot parse what starts here"
    return Refusal(BAD_SYNTAX, what, token.location)
