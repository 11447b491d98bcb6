"""Reads a list or a mapping as Python prints it, which is how pandas and `datasets` write one into a CSV file.

Nothing is run. numpy's arrays need care: they have no commas, so Python itself would read `['a' 'b']` as `['ab']`.
"""

import ast
import io
import json
import tokenize
import warnings
from typing import Any

from lora_parity.spec.strict_json import parse_json

_VALUE_TOKENS = (tokenize.STRING, tokenize.NUMBER, tokenize.NAME)
_LAYOUT_TOKENS = (tokenize.NL, tokenize.NEWLINE, tokenize.ENDMARKER)
#: numpy and pandas print these for single values.
_NAMED_VALUES = {"nan": None, "np.True_": True, "np.False_": False}


def parse_repr(text: str) -> Any:
    """Returns the value that a text stands for, with JSON's types, or raises ValueError."""
    try:
        with warnings.catch_warnings():
            # Python warns of an escape that it doesn't know.
            warnings.simplefilter("ignore")
            tree = ast.parse(_with_commas(text.strip()), mode="eval")
        value = ast.literal_eval(_NumpyRemover().visit(tree))
        # A set or bytes fail here, and so does the `...` of an array that numpy has shortened.
        as_json = json.dumps(value)
    except (SyntaxError, tokenize.TokenError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError("this is not a value as Python prints it.") from error
    return parse_json(as_json)


def _with_commas(text: str) -> str:
    """Returns the text with a comma between any two values that follow each other without one."""
    pieces = []
    after_a_value = False
    for token in tokenize.generate_tokens(io.StringIO(text, newline=None).readline):
        if token.type in _LAYOUT_TOKENS:
            continue
        starts_a_value = token.type in _VALUE_TOKENS or token.string in ("[", "{", "-")
        if after_a_value and starts_a_value:
            pieces.append(",")
        pieces.append(token.string)
        after_a_value = token.type in _VALUE_TOKENS or token.string in ("]", "}", ")")
    return "".join(pieces)


class _NumpyRemover(ast.NodeTransformer):
    """Puts the plain value in the place of `array([...], dtype=object)`, `np.int64(1)` and the like."""

    def visit_Call(self, node: ast.Call) -> Any:
        function = ast.unparse(node.func)
        is_numpy = function in ("array", "list") or function.startswith("np.")
        if is_numpy and len(node.args) == 1:
            return self.visit(node.args[0])
        return node

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return _named_value(node)

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        return _named_value(node)


def _named_value(node: ast.expr) -> ast.expr:
    name = ast.unparse(node)
    if name in _NAMED_VALUES:
        return ast.Constant(_NAMED_VALUES[name])
    return node
