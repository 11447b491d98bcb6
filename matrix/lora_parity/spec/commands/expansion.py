"""Fills in a shell's words from its variables, as bash does."""

import os
import re
from collections import ChainMap
from dataclasses import dataclass, field, replace

from lora_parity.spec.commands import gaps
from lora_parity.spec.commands.invocation import TextBudget
from lora_parity.spec.commands.shell_tree import (
    Script,
    ShellParameter,
    ShellSubstitution,
    ShellText,
    SimpleCommand,
    Word,
)

#: The name under which a script's arguments are kept, as an array.
ARGUMENTS = "@"


@dataclass(frozen=True)
class ShellVariable:
    """A variable. A plain one has one value, an array any number, and one that is unset has None."""

    values: tuple[str, ...] | None
    exported: bool = False


@dataclass(frozen=True)
class _Piece:
    """A piece of a word with its variables filled in."""

    text: str
    #: Whether blanks in it part words, as they do in a variable outside quotes.
    splits: bool = False
    #: Whether it starts a word of its own, as the later items of an array do.
    starts_word: bool = False


@dataclass
class ShellScope:
    """The variables of one shell. The working folder is the variable PWD."""

    variables: ChainMap[str, ShellVariable]
    budget: TextBudget
    #: The place of the command that is being read.
    where: str
    in_container: bool
    has_hidden_variables: bool
    #: The name in each assignment so far, in order.
    assigned: list[str] = field(default_factory=list)
    #: The variables that some function sets, each with the gap that stands for its value.
    set_by_functions: dict[str, str] = field(default_factory=dict)

    def child(self) -> "ShellScope":
        """Returns the scope of a subshell, whose assignments don't reach this one."""
        return replace(self, variables=self.variables.new_child(), assigned=[])

    def values(self, name: str) -> tuple[str, ...] | None:
        """Returns a variable's values, or None if it is not set."""
        if name in self.set_by_functions:
            return (self.set_by_functions[name],)
        return self.variables.get(name, ShellVariable(None)).values

    def value(self, name: str) -> str:
        """Returns a variable's first value, or empty text."""
        values = self.values(name)
        return values[0] if values else ""

    def assign(self, name: str, values: tuple[str, ...] | None, export: bool = False) -> None:
        """Sets a variable. One that was exported stays so, unless it is unset."""
        was_exported = values is not None and name in self.variables and self.variables[name].exported
        self.variables[name] = ShellVariable(values, export or was_exported)
        self.assigned.append(name)

    def unknown(self, description: str) -> str:
        """Returns the gap for something in the current command whose value is not worked out."""
        return gaps.unknown(f"{self.where}: the server's command holds {description}. Write the value in its place.")

    def text(self, word: Word) -> str:
        """Returns a word as the value of an assignment, which is never split."""
        texts = []
        for piece in self._pieces(word):
            if piece.starts_word:
                texts.append(" ")
            texts.append(piece.text)
        return "".join(texts)

    def words(self, words: list[Word]) -> list[str]:
        """Returns the arguments that the words come to."""
        arguments = []
        for word in words:
            pieces = self._pieces(word)
            if _is_pattern(word):
                pieces.append(_Piece(self.unknown("a pattern outside quotes, such as `dir/*` or `{a,b}`")))
            arguments.extend(self._split(pieces))
        return arguments

    def _split(self, pieces: list[_Piece]) -> list[str]:
        separators = " \t\n" if self.values("IFS") is None else self.value("IFS")
        words: list[list[str]] = [[]]
        for piece in pieces:
            if piece.starts_word:
                words.append([])
            if not piece.splits:
                words[-1].append(piece.text)
                continue
            texts = re.split(f"[{re.escape(separators)}]+", piece.text) if separators else [piece.text]
            for position, text in enumerate(texts):
                if position > 0:
                    words.append([])
                if text:
                    words[-1].append(text)
        return ["".join(texts) for texts in words if texts]

    def _pieces(self, word: Word, is_operand: bool = False) -> list[_Piece]:
        pieces = []
        for position, part in enumerate(word):
            if isinstance(part, ShellText):
                text = self._with_home(part.text) if position == 0 and not part.quoted else part.text
                pieces.append(_Piece(self.budget.spend(text), splits=is_operand and not part.quoted))
            elif isinstance(part, ShellParameter):
                pieces.extend(self._parameter(part))
            elif isinstance(part, ShellSubstitution):
                pieces.append(_Piece(self.budget.spend(self._output(part.script)), splits=not part.quoted))
            else:
                pieces.append(_Piece(self.unknown(part.description)))
        return pieces

    def _with_home(self, text: str) -> str:
        """Returns the start of a word with `~` filled in. bash also does that after `name=`."""
        match = re.match(r"([A-Za-z_]\w*=)?(~[\w.-]*)(?=[/:]|$)", text)
        if match is None:
            return text
        if match[2] == "~" and self.value("HOME"):
            home = self.value("HOME")
        elif self.in_container:
            home = gaps.unset("HOME")
        else:
            home = os.path.expanduser(match[2])
        return text[: match.start(2)] + home + text[match.end() :]

    def _parameter(self, parameter: ShellParameter) -> list[_Piece]:
        values = self._selected_values(parameter)
        action = parameter.operator.lstrip(":")
        is_missing = not values or (parameter.operator.startswith(":") and not any(values))
        is_list = "@" in (parameter.name, parameter.index)
        # Quotes make a word even of nothing, except around a list.
        nothing = [_Piece("")] if parameter.quoted and not is_list else []

        if values is None and (action in ("", "?") or self.has_hidden_variables):
            return [_Piece(self._gap_for(parameter.name))]
        if action == "+" and not gaps.has_unknown("".join(values or ())):
            return nothing if is_missing else nothing + self._pieces(parameter.operand, is_operand=True)
        if action == "-" and is_missing:
            return nothing + self._pieces(parameter.operand, is_operand=True)
        if action == "=" and is_missing:
            values = (self.text(parameter.operand),)
            self.assign(parameter.name, values)

        if parameter.quoted and not is_list:
            values = (" ".join(values or ()),)
        pieces = []
        for position, value in enumerate(values or ()):
            pieces.append(_Piece(self.budget.spend(value), splits=not parameter.quoted, starts_word=position > 0))
        return pieces

    def _selected_values(self, parameter: ShellParameter) -> tuple[str, ...] | None:
        """Returns the values that a name and an index stand for, or None if there is no such variable."""
        if parameter.name in ("@", "*"):
            return self.values(ARGUMENTS)
        if parameter.name.isdigit() and int(parameter.name) > 0:
            values = self.values(ARGUMENTS)
            index = int(parameter.name) - 1
        elif parameter.index in ("@", "*"):
            return self.values(parameter.name)
        else:
            values = self.values(parameter.name)
            index = int(parameter.index or 0)
        if values and gaps.has_unknown(values[0]):
            return values[:1]
        if values is None or index >= len(values):
            return None
        return (values[index],)

    def _gap_for(self, name: str) -> str:
        if name.isdigit():
            return gaps.unknown(
                f"{self.where}: the server's command needs the script's argument `${name}`. "
                "Give the command that runs the script, such as `bash serve.sh ARGUMENT`."
            )
        return gaps.unset(name)

    def _output(self, script: Script) -> str:
        """Returns what a substitution prints, if it only works out a path. Any other is a gap."""
        gap = self.unknown("the output of another command, which is never run")
        links = [link for chain in script for link in chain]
        subshell = self.child()
        output = ""
        for link in links:
            if output or link.operator == "||" or not isinstance(link.command, SimpleCommand):
                return gap
            folder = subshell.value("PWD")
            words = [word for word in subshell.words(link.command.words) if word != "--"]
            if any(gaps.has_gap(word) for word in words):
                return gap
            match words:
                case ["cd", path] | ["cd", "-P", path]:
                    subshell.assign("PWD", (gaps.joined_path(folder, path),))
                case ["pwd"] | ["pwd", "-L"]:
                    output = folder
                case ["dirname", path]:
                    output = os.path.dirname(path.rstrip("/") or "/") or "."
                case ["basename", path]:
                    output = os.path.basename(path.rstrip("/"))
                case ["pwd", "-P"]:
                    output = self._real_path(folder)
                case ["realpath", path] | ["readlink", "-f", path]:
                    output = self._real_path(gaps.joined_path(folder, path))
                case _:
                    return gap
        return output

    def _real_path(self, path: str) -> str:
        return path if self.in_container or gaps.has_gap(path) else os.path.realpath(path)


def _is_pattern(word: Word) -> bool:
    """Returns whether a shell would expand the word by its braces, or to the files that match it."""
    unquoted = ""
    for part in word:
        unquoted += part.text if isinstance(part, ShellText) and not part.quoted else "_"
    for inside in re.findall(r"\{([^{}]*)\}", unquoted):
        if "," in inside or ".." in inside:
            return True
    # No file matches a word like `name=dir/*`, so a shell leaves it as it is.
    return "/" in unquoted and "=" not in unquoted and re.search(r"[*?]", unquoted) is not None
