"""Reads the words of a shell script: quotes, escapes, variables and substitutions."""

import codecs
import re
from abc import ABC, abstractmethod

from lora_parity.core.errors import InputError
from lora_parity.spec.commands.shell_tree import (
    Script,
    ShellParameter,
    ShellSubstitution,
    ShellText,
    UnreadPart,
    Word,
    WordPart,
)

#: It allows what pasting adds: spaces after the backslash, and the shell's second prompt before a flag.
CONTINUATION = r"\\[ \t]*(?:\n(?:> +(?=-))?|\Z)"
#: Such as `<model>`, as manuals write it.
PLACEHOLDER = r"<[A-Za-z][\w./-]*>"

_PLAIN = r"""[^ \t\n\xa0;&|()<>\\'"$`\u2018\u2019\u201c\u201d]+"""
_PLAIN_IN_BRACES = r"""[^}\\'"$`]+"""
_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_ESCAPE = r"\\(?:[abfnrtv\\'\"]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|[0-3]?[0-7]{1,2})"


class WordReader(ABC):
    """A position in a script, from which words are read."""

    def __init__(self, text: str, source: str, numbered: bool) -> None:
        """`source` starts each error message. With `numbered` it is a file, and the line is added to it."""
        self._text = text
        self._source = source
        self._numbered = numbered
        self._position = 0
        self._line = 1

    @abstractmethod
    def _script_until(self, closing: str) -> Script:
        """Reads the commands up to a closing word or sign, and that too."""

    @abstractmethod
    def _script_of(self, text: str) -> Script:
        """Returns the commands in another text."""

    def _peek(self, pattern: str) -> re.Match[str] | None:
        return re.compile(pattern, re.DOTALL).match(self._text, self._position)

    def _take(self, pattern: str) -> re.Match[str] | None:
        """Moves past the pattern, if it comes next."""
        match = self._peek(pattern)
        if match:
            self._position = match.end()
            self._line += match[0].count("\n")
        return match

    def _error(self, cause: str, line: int) -> InputError:
        place = f"{self._source}:{line}" if self._numbered else self._source
        return InputError(f"{place}: {cause}")

    def _require(self, pattern: str, opening: str, line: int) -> re.Match[str]:
        """Moves past the end of something that was opened on a line."""
        if match := self._take(pattern):
            return match
        raise self._error(f"{opening} is not closed.", line)

    def _word(self) -> Word:
        """Reads a word. It is empty if none starts here."""
        parts: list[WordPart] = []
        while True:
            if match := self._take(_PLAIN):
                parts.append(ShellText(match[0], quoted=False))
            elif self._take(PLACEHOLDER):
                parts.append(UnreadPart("a placeholder in angle brackets"))
            elif self._take("[\u2018\u2019\u201c\u201d]"):
                parts.append(UnreadPart("a curly quotation mark, which a shell doesn't take for a quote"))
            elif self._take(r"[<>]\("):
                self._script_until(")")
                parts.append(UnreadPart("the output of another command"))
            elif self._peek(r"""[\\'"$`]"""):
                parts.extend(self._special_parts())
            else:
                return tuple(parts)

    def _special_parts(self) -> list[WordPart]:
        """Reads what a backslash, a quote, a dollar sign or a backtick starts, outside double quotes."""
        line = self._line
        if self._take(CONTINUATION):
            return []
        if match := self._take(r"\\(.)"):
            return [ShellText(match[1], quoted=True)]
        if self._take("'"):
            match = self._require("([^']*)'", "a quote", line)
            return [ShellText(match[1], quoted=True)]
        if self._take(r"\$'"):
            match = self._require(r"((?:[^'\\]|\\.)*)'", "a quote", line)
            return [ShellText(re.sub(_ESCAPE, _unescaped, match[1]), quoted=True)]
        if self._take(r'\$?"'):
            parts = self._quoted_parts('"')
            self._require('"', "a quote", line)
            return parts or [ShellText("", quoted=True)]
        return [self._expansion(quoted=False)]

    def _quoted_parts(self, endings: str) -> list[WordPart]:
        """Reads the inside of double quotes, up to one of the characters in `endings`."""
        parts: list[WordPart] = []
        while True:
            if self._take(r"\\\n"):
                continue
            if match := self._take(rf"\\([$`\\{endings}])") or self._take(rf"([^$`\\{endings}]+|\\)"):
                parts.append(ShellText(match[1], quoted=True))
            elif self._peek("[$`]"):
                parts.append(self._expansion(quoted=True))
            else:
                return parts

    def _expansion(self, quoted: bool) -> WordPart:
        """Reads what a dollar sign or a backtick starts."""
        line = self._line
        if self._take("`"):
            match = self._require(r"((?:[^`\\]|\\.)*)`", "a backtick", line)
            return ShellSubstitution(self._script_of(re.sub(r"\\([$`\\])", r"\1", match[1])), quoted)
        if self._take(r"\$\(\("):
            self._skip_arithmetic()
            return UnreadPart("arithmetic")
        if self._take(r"\$\("):
            return ShellSubstitution(self._script_until(")"), quoted)
        if self._take(r"\$\{"):
            return self._braced_parameter(quoted)
        if parameter := self._take(rf"\$({_NAME}|[0-9@*])"):
            return ShellParameter(parameter[1], quoted)
        if special := self._take(r"\$[$!?#-]"):
            return UnreadPart(f"`{special[0]}`")
        self._take(r"\$")
        return ShellText("$", quoted)

    def _braced_parameter(self, quoted: bool) -> WordPart:
        """Reads the rest of `${...}`."""
        line = self._line
        head = self._take(rf"({_NAME}|[0-9]{{1,4}}|[@*])(?:\[([@*]|[0-9]{{1,4}})\])?(:?[-=+?]|(?=\}}))")
        operand: list[WordPart] = []
        while not self._peek(r"\}|\Z"):
            if quoted and not self._peek('"'):
                operand.extend(self._quoted_parts('"}'))
            elif match := self._take(_PLAIN_IN_BRACES):
                operand.append(ShellText(match[0], quoted=False))
            else:
                operand.extend(self._special_parts())
        self._require(r"\}", "a `${`", line)
        if head is None:
            return UnreadPart("a `${...}` that cuts, counts or replaces text")
        return ShellParameter(head[1], quoted, head[2] or "", head[3], tuple(operand))

    def _skip_arithmetic(self) -> None:
        """Moves past the rest of `((...))`."""
        line = self._line
        depth = 2
        while depth:
            match = self._require(r"[^()]*([()])", "a `((`", line)
            depth += 1 if match[1] == "(" else -1


def _unescaped(match: re.Match[str]) -> str:
    return codecs.decode(match[0], "unicode_escape")
