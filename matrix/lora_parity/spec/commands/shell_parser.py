"""Parses a shell script into its commands.

tree-sitter-bash is no substitute: with no error, it reads `$A/$B-x/$C` as two words. bashlex refuses arrays.
"""

import re

from lora_parity.spec.commands.shell_tree import (
    BlockKind,
    Chain,
    ChainLink,
    Script,
    ShellAssignment,
    ShellBlock,
    ShellText,
    SimpleCommand,
    UnreadPart,
    Word,
)
from lora_parity.spec.commands.shell_words import CONTINUATION, PLACEHOLDER, WordReader

#: The commands whose arguments are assignments.
DECLARATIONS = ("export", "declare", "typeset", "readonly", "local")

_WORD_END = r"(?=[\s;&|()<>]|\Z)"
_BLANKS = rf"(?:[ \t\xa0]|{CONTINUATION}|\\ +#[^\n]*\n)*(?:#[^\n]*)?"
_ASSIGNMENT = r"([A-Za-z_][A-Za-z0-9_]*)(\[[^\]\s]*\])?(\+?)="
_REDIRECTION = rf"(?!{PLACEHOLDER}|[<>]\()(?:&>>?|[0-9]*(<<<|<<-?|>>|[<>]&|>\||<>|[<>]))"
_FUNCTION = r"function[ \t]+[\w:.-]+(?:[ \t]*\([ \t]*\))?|[\w:.-]+[ \t]*\([ \t]*\)"
_END_OF_CASE = r";;&?|;&"


def parse_script(text: str, source: str, numbered: bool) -> Script:
    """Returns a script's commands, or raises InputError. With `numbered`, errors add the line to `source`."""
    return _ScriptParser(text, source, numbered).script()


class _ScriptParser(WordReader):
    """Reads commands. Of `if` and its like it keeps only which commands are inside."""

    def __init__(self, text: str, source: str, numbered: bool) -> None:
        super().__init__(text, source, numbered)
        #: The closing words of the here-documents that start on the next line.
        self._here_documents: list[str] = []

    def script(self) -> Script:
        """Reads the whole text."""
        return self._chains(r"\Z")

    def _script_of(self, text: str) -> Script:
        parser = _ScriptParser(text, self._source, self._numbered)
        parser._line = self._line
        return parser.script()

    def _script_until(self, closing: str) -> Script:
        line = self._line
        pattern = r"\)" if closing == ")" else re.escape(closing) + _WORD_END
        script = self._chains(pattern)
        if not self._take(pattern):
            raise self._error(f"what starts here lacks its closing `{closing}`.", line)
        return script

    def _chains(self, ending: str) -> Script:
        """Reads commands until the pattern `ending` or the end of the text comes next."""
        script: Script = []
        while True:
            self._skip_lines()
            if self._peek(rf"{ending}|\Z"):
                return script
            if not self._take(rf";|&(?![&>])|(?:then|elif|else|do){_WORD_END}|\$[ \xa0]"):
                script.append(self._chain())

    def _skip_lines(self) -> None:
        """Moves past blanks, comments, line ends and the here-documents that follow those."""
        self._take(_BLANKS)
        while self._take(r"\n"):
            for closing in self._here_documents:
                while line := self._take(r"[^\n]*\n|[^\n]+"):
                    if line[0].strip() == closing:
                        break
            self._here_documents.clear()
            self._take(_BLANKS)

    def _chain(self) -> Chain:
        chain = [ChainLink("", self._pipeline())]
        while operator := self._take(r"&&|\|\|"):
            self._skip_lines()
            chain.append(ChainLink(operator[0], self._pipeline()))
        return chain

    def _pipeline(self) -> SimpleCommand | ShellBlock:
        commands = [self._command()]
        while self._take(r"\|(?!\|)&?"):
            self._skip_lines()
            commands.append(self._command())
        if len(commands) == 1:
            return commands[0]
        return ShellBlock(commands[0].line, BlockKind.SUBSHELL, [[ChainLink("", command)] for command in commands])

    def _command(self) -> SimpleCommand | ShellBlock:
        self._take(r"![ \t]+")
        block = self._block()
        if block is None:
            return self._simple_command()
        self._take(_BLANKS)
        while self._redirection(outputs=[]):
            self._take(_BLANKS)
        return block

    def _block(self) -> ShellBlock | None:
        """Reads a compound command, if one starts here."""
        line = self._line
        if self._take(r"\(\("):
            self._skip_arithmetic()
            return ShellBlock(line, BlockKind.BRANCH, [])
        if self._take(rf"\[\[{_WORD_END}"):
            self._require(rf".*?\s\]\]{_WORD_END}", "a `[[`", line)
            return ShellBlock(line, BlockKind.BRANCH, [])
        if self._take(r"\("):
            return ShellBlock(line, BlockKind.SUBSHELL, self._script_until(")"))
        if self._take(rf"\{{{_WORD_END}"):
            return ShellBlock(line, BlockKind.GROUP, self._script_until("}"))
        if self._take(rf"if{_WORD_END}"):
            return ShellBlock(line, BlockKind.BRANCH, self._script_until("fi"))
        if match := self._take(r"(?:for|select)[ \t]+(\w+)"):
            item = ShellAssignment(match[1], [(UnreadPart("the variable of a loop"),)])
            first_step = [ChainLink("", SimpleCommand(line, [item]))]
            return ShellBlock(line, BlockKind.BRANCH, [first_step, *self._script_until("done")])
        if self._take(rf"(?:while|until|for){_WORD_END}"):
            return ShellBlock(line, BlockKind.BRANCH, self._script_until("done"))
        if self._take(rf"case{_WORD_END}"):
            return ShellBlock(line, BlockKind.BRANCH, self._cases())
        if self._take(_FUNCTION):
            self._skip_lines()
            return ShellBlock(line, BlockKind.FUNCTION, [[ChainLink("", self._command())]])
        return None

    def _cases(self) -> Script:
        """Reads the rest of `case`, and returns the commands of all its branches."""
        line = self._line
        self._take(_BLANKS)
        self._word()
        self._skip_lines()
        self._require(rf"in{_WORD_END}", "a `case`", line)
        script = []
        self._skip_lines()
        while not self._take(rf"esac{_WORD_END}"):
            while self._take(r"[ \t(|]+") or self._word():
                pass
            self._require(r"\)", "a `case`", line)
            script.extend(self._chains(rf"{_END_OF_CASE}|esac{_WORD_END}"))
            self._take(_END_OF_CASE)
            self._skip_lines()
        return script

    def _simple_command(self) -> SimpleCommand:
        command = SimpleCommand(self._line)
        start = self._position
        while True:
            self._take(_BLANKS)
            if self._redirection(command.outputs):
                continue
            if _takes_assignments(command) and (head := self._take(_ASSIGNMENT)):
                command.assignments.append(self._assignment(head))
            elif word := self._word():
                command.words.append(word)
            else:
                break
        if self._position == start or self._peek(r"\("):
            raise self._error("this is not valid shell: a bracket, `|` or `&&` is out of place.", self._line)
        return command

    def _assignment(self, head: re.Match[str]) -> ShellAssignment:
        """Reads the value that follows `NAME=`."""
        name, index, plus = head.groups()
        line = self._line
        if self._take(r"\("):
            words: list[Word] = []
            self._skip_lines()
            while word := self._word():
                words.append(word)
                self._skip_lines()
            self._require(r"\)", "an array", line)
            return ShellAssignment(name, words, is_array=True, appends=bool(plus))
        word = self._word()
        if index:
            word = (UnreadPart("an array that is set item by item"),)
        return ShellAssignment(name, [word], appends=bool(plus))

    def _redirection(self, outputs: list[Word]) -> bool:
        """Moves past a redirection, and returns whether there was one. A file that it writes is added to `outputs`."""
        match = self._take(_REDIRECTION)
        if match is None:
            return False
        self._take(_BLANKS)
        target = self._word()
        if match[1] in ("<<", "<<-"):
            self._here_documents.append("".join(part.text for part in target if isinstance(part, ShellText)))
        elif match[1] in (">", ">>", ">|"):
            outputs.append(target)
        return True


def _takes_assignments(command: SimpleCommand) -> bool:
    """Returns whether `NAME=` would start an assignment after the words so far."""
    if not command.words:
        return True
    first_part = command.words[0][0]
    return isinstance(first_part, ShellText) and first_part.text in DECLARATIONS
