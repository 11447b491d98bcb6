"""Goes through a shell script without running it, and tells which programs it would start."""

import re
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from lora_parity.spec.commands import gaps
from lora_parity.spec.commands.expansion import ARGUMENTS, ShellScope, ShellVariable
from lora_parity.spec.commands.invocation import CommandFile, Invocation, TextBudget
from lora_parity.spec.commands.shell_parser import DECLARATIONS, parse_script
from lora_parity.spec.commands.shell_tree import BlockKind, Chain, ShellAssignment, ShellBlock, SimpleCommand

VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")

#: Files that choose a Python or set up a login, and say nothing of the server.
_SETUP_FILE = re.compile(r"(^|/)(activate|conda\.sh|mamba\.sh|\.?bashrc|\.?profile|\.bash_profile|\.zshrc)$")
#: Commands that are there for their effect, so that `&&` after them is no condition.
_STEPS = {*DECLARATIONS, "cd", "pushd", "source", ".", "set", "unset", "mkdir", "echo", "conda", "module", "true", ":"}
#: The variables that a shell keeps for itself.
_SHELLS_OWN = ("PWD", "OLDPWD", "IFS")


class ScriptWalk:
    """One shell, which hands each program that it comes to to `start`."""

    def __init__(self, shell: Invocation, budget: TextBudget, start: Callable[[Invocation], None]) -> None:
        """The words of `shell` are the script's name, which may be missing, and its arguments."""
        self._shell = shell
        self._start = start
        self._is_conditional = shell.is_conditional
        self._follows_test = False
        self._exports_all = False
        self._written_files = set(shell.written_files)
        self._source = shell.where
        self._numbered = False
        self._inherited = _exported({name: text for name, text in shell.inherited.items() if name not in _SHELLS_OWN})
        variables = ChainMap(_exported(dict(shell.variables)), self._inherited)
        in_container = shell.container is not None
        self._scope = ShellScope(variables, budget, shell.where, in_container, shell.has_hidden_variables)
        variables["PWD"] = ShellVariable((shell.folder,))
        variables["0"] = ShellVariable(shell.words[:1] or ("bash",))
        variables["BASH_SOURCE"] = variables["0"]
        variables[ARGUMENTS] = ShellVariable(shell.words[1:])

    def read_text(self, text: str) -> None:
        """Goes through commands that stand at the current place."""
        self._read(text, self._scope.where, numbered=False)

    def read_file(self, file: CommandFile) -> None:
        """Goes through the commands of a file."""
        self._read(file.text, file.name, numbered=True)

    def _read(self, text: str, source: str, numbered: bool) -> None:
        outer = self._source, self._numbered
        self._source, self._numbered = source, numbered
        for chain in parse_script(self._scope.budget.spend(text), source, numbered):
            self._chain(chain)
        self._source, self._numbered = outer

    def _place(self, line: int) -> str:
        return f"{self._source}:{line}" if self._numbered else self._source

    def _chain(self, chain: Chain) -> None:
        """Goes through `a && b || c`. What follows a test holds for the rest of the chain, and is in doubt after it."""
        first_in_doubt = None
        for link in chain:
            if link.operator == "||":
                with self._branch(link.command.line):
                    self._command(link.command)
                continue
            self._follows_test = first_in_doubt is not None
            is_step = self._command(link.command)
            if not is_step and first_in_doubt is None:
                first_in_doubt = len(self._scope.assigned)
        if first_in_doubt is not None:
            self._doubt(first_in_doubt, chain[0].command.line)

    def _command(self, command: SimpleCommand | ShellBlock) -> bool:
        """Goes through a command, and returns whether it is a step that can be taken to succeed."""
        if isinstance(command, SimpleCommand):
            return self._simple_command(command)
        self._block(command)
        return False

    def _block(self, block: ShellBlock) -> None:
        outer_scope = self._scope
        if block.kind in (BlockKind.SUBSHELL, BlockKind.FUNCTION):
            self._scope = outer_scope.child()
        if block.kind in (BlockKind.BRANCH, BlockKind.FUNCTION):
            with self._branch(block.line):
                for chain in block.script:
                    self._chain(chain)
        else:
            for chain in block.script:
                self._chain(chain)
        if block.kind is BlockKind.FUNCTION:
            # It may be called at any later point, so no later assignment settles these.
            for name in set(self._scope.assigned) - {ARGUMENTS, "IFS"}:
                gap = self._scope.value(name)
                outer_scope.set_by_functions[name] = gap
                outer_scope.assign(name, (gap,), self._scope.variables[name].exported)
        self._scope = outer_scope

    @contextmanager
    def _branch(self, line: int) -> Iterator[None]:
        """Surrounds commands that may or may not run."""
        was_conditional = self._is_conditional
        self._is_conditional = True
        first_in_doubt = len(self._scope.assigned)
        yield
        self._doubt(first_in_doubt, line)
        self._is_conditional = was_conditional

    def _doubt(self, first_assignment: int, line: int) -> None:
        """Turns the values of the latest assignments into gaps."""
        for name in set(self._scope.assigned[first_assignment:]) - {"IFS"}:
            if name == ARGUMENTS and not self._shell.words[1:] and not self._scope.values(ARGUMENTS):
                continue
            subject = {"PWD": "the working folder", ARGUMENTS: "the list of arguments"}.get(name, f"`${name}`")
            gap = gaps.unknown(
                f"{self._place(line)}: the server's command uses {subject}, which is set under a condition, in a loop "
                "or in a function, so its value is ambiguous. Set it once outside those, or give the command alone."
            )
            self._scope.variables[name] = replace(self._scope.variables[name], values=(self._scope.budget.spend(gap),))

    def _simple_command(self, command: SimpleCommand) -> bool:
        self._scope.where = self._place(command.line)
        words = self._scope.words(command.words)
        outputs = self._scope.words(command.outputs)
        if words[:1] == ["tee"] or words[:2] == ["sed", "-i"]:
            outputs.extend(words[1:])
        for path in outputs:
            self._written_files.add(gaps.joined_path(self._scope.value("PWD"), path))
        if not words:
            for assignment in command.assignments:
                self._scope.assign(assignment.name, _assigned_values(assignment, self._scope), self._exports_all)
            return True
        if words[0] in DECLARATIONS:
            self._declare(words, command.assignments)
        elif not self._builtin(words[0], words[1:]):
            scope = self._scope.child()
            for assignment in command.assignments:
                scope.assign(assignment.name, _assigned_values(assignment, scope), export=True)
            self._start(self._invocation(words, scope))
        return words[0] in _STEPS

    def _invocation(self, words: list[str], scope: ShellScope) -> Invocation:
        variables = {}
        inherited = {}
        for name, variable in scope.variables.items():
            scope.budget.spend("")
            if variable is self._inherited.get(name):
                inherited[name] = self._shell.inherited[name]
            elif variable.exported and variable.values is not None:
                variables[name] = scope.value(name)
        return replace(
            self._shell,
            words=tuple(words),
            where=scope.where,
            folder=scope.value("PWD"),
            variables=variables,
            inherited=inherited,
            has_hidden_variables=scope.has_hidden_variables,
            written_files=frozenset(map(scope.budget.spend, self._written_files)),
            is_conditional=self._is_conditional,
        )

    def _declare(self, words: list[str], assignments: list[ShellAssignment]) -> None:
        """Follows `export` and its like."""
        scope = self._scope
        if words[0] == "local":
            return
        options = "".join(word for word in words if word.startswith("-"))
        exports = self._exports_all or "x" in options or (words[0] == "export" and "n" not in options)
        values = {assignment.name: _assigned_values(assignment, scope) for assignment in assignments}
        for name in values:
            scope.assign(name, values[name], exports)
        for word in words[1:]:
            name, equals, value = word.partition("=")
            if gaps.has_gap(name):
                scope.has_hidden_variables = True
            elif equals and VARIABLE_NAME.fullmatch(name):
                scope.assign(name, (value,), exports)
            elif exports and VARIABLE_NAME.fullmatch(name):
                is_inherited = name in self._inherited and scope.variables[name] is self._inherited[name]
                if not is_inherited:
                    scope.assign(name, scope.values(name), export=True)

    def _builtin(self, name: str, arguments: list[str]) -> bool:
        """Follows a command that changes the shell itself, and returns whether it was one."""
        scope = self._scope
        operands = [argument for argument in arguments if not argument.startswith("-")]
        if name in ("cd", "pushd", "popd"):
            self._change_folder(name, arguments, operands)
        elif name in ("source", ".") and arguments:
            self._source_file(arguments[0])
        elif name == "eval":
            self.read_text(" ".join(arguments))
        elif name == "set":
            self._set(arguments)
        elif name == "shift":
            count = int(operands[0]) if operands and re.fullmatch("[0-9]{1,4}", operands[0]) else 1
            if not gaps.has_unknown(scope.value(ARGUMENTS)):
                scope.assign(ARGUMENTS, (scope.values(ARGUMENTS) or ())[count:])
        elif name == "unset":
            for operand in filter(VARIABLE_NAME.fullmatch, operands):
                scope.assign(operand, None)
        elif name in ("read", "mapfile", "readarray", "getopts", "let") or (name == "printf" and "-v" in arguments):
            for match in filter(None, map(VARIABLE_NAME.match, operands)):
                scope.assign(match[0], (scope.unknown(f"a variable that `{name}` sets"),))
        else:
            return False
        return True

    def _change_folder(self, name: str, arguments: list[str], operands: list[str]) -> None:
        scope = self._scope
        if name == "popd" or arguments == ["-"]:
            target = scope.unknown("a return to an earlier folder")
        elif operands:
            target = operands[0]
        else:
            target = scope.value("HOME") or gaps.unset("HOME")
        scope.assign("PWD", (scope.budget.spend(gaps.joined_path(scope.value("PWD"), target)),))

    def _source_file(self, path: str) -> None:
        if _SETUP_FILE.search(path):
            return
        file = self._invocation([], self._scope).file(path)
        if file is None:
            # A file that the script first tests for may be absent. Any other is there when it really runs.
            is_optional = self._is_conditional or self._follows_test
            if not is_optional or self._scope.in_container or gaps.has_gap(path):
                self._scope.has_hidden_variables = True
            return
        outer_source = self._scope.variables["BASH_SOURCE"]
        self._scope.variables["BASH_SOURCE"] = ShellVariable((path,))
        self.read_file(file)
        self._scope.variables["BASH_SOURCE"] = outer_source

    def _set(self, arguments: list[str]) -> None:
        """Follows `set -a` and `set -- words`. Other options change no command."""
        for position, argument in enumerate(arguments):
            if argument == "--":
                self._scope.assign(ARGUMENTS, tuple(arguments[position + 1 :]))
                return
            if re.fullmatch(r"[-+]\w*a\w*", argument):
                self._exports_all = argument.startswith("-")
            elif argument == "allexport":
                self._exports_all = arguments[position - 1].startswith("-")


def _exported(environment: dict[str, str]) -> dict[str, ShellVariable]:
    return {name: ShellVariable((value,), exported=True) for name, value in environment.items()}


def _assigned_values(assignment: ShellAssignment, scope: ShellScope) -> tuple[str, ...]:
    """Returns the values that a variable has after an assignment."""
    earlier = (scope.values(assignment.name) or ()) if assignment.appends else ()
    for value in earlier:
        scope.budget.spend(value)
    if assignment.is_array:
        return (*earlier, *scope.words(assignment.words))
    return ("".join(earlier[:1]) + scope.text(assignment.words[0]), *earlier[1:])
