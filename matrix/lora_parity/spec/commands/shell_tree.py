"""The parts of a parsed shell script."""

from dataclasses import dataclass, field
from enum import Enum, auto


@dataclass(frozen=True)
class ShellText:
    """Text that stands for itself."""

    text: str
    quoted: bool


@dataclass(frozen=True)
class ShellParameter:
    """`$NAME`, or `${NAME[index]:-operand}` with any of its parts."""

    name: str
    quoted: bool
    index: str = ""
    operator: str = ""
    operand: "Word" = ()


@dataclass(frozen=True)
class ShellSubstitution:
    """`$(script)`, or the same in backticks."""

    script: "Script"
    quoted: bool


@dataclass(frozen=True)
class UnreadPart:
    """A part of a word whose value is not worked out, such as arithmetic."""

    #: What it is, to follow "the server's command holds".
    description: str


WordPart = ShellText | ShellParameter | ShellSubstitution | UnreadPart
Word = tuple[WordPart, ...]


@dataclass(frozen=True)
class ShellAssignment:
    """`NAME=word` or `NAME=(words)`, or the same with `+=`."""

    name: str
    words: list[Word]
    is_array: bool = False
    appends: bool = False


@dataclass(frozen=True)
class SimpleCommand:
    """Assignments and words. What `export` and its like assign is among the assignments."""

    line: int
    assignments: list[ShellAssignment] = field(default_factory=list)
    words: list[Word] = field(default_factory=list)
    #: The files that its output is redirected to.
    outputs: list[Word] = field(default_factory=list)


class BlockKind(Enum):
    """How a block's commands are run."""

    GROUP = auto()
    #: Parentheses or a pipeline, whose variables are gone afterwards.
    SUBSHELL = auto()
    #: `if`, `case` or a loop.
    BRANCH = auto()
    FUNCTION = auto()


@dataclass(frozen=True)
class ShellBlock:
    """Commands that belong together."""

    line: int
    kind: BlockKind
    script: "Script"


@dataclass(frozen=True)
class ChainLink:
    """A command, with the `&&` or `||` before it. The first of a chain has neither."""

    operator: str
    command: SimpleCommand | ShellBlock


Chain = list[ChainLink]
Script = list[Chain]
