"""The most that a user's files may hold. Each is far above real use, and is checked before it can cost time."""

SPEC_BYTES = 1_000_000
PINS_BYTES = 16_000_000
CONFIG_BYTES = 16_000_000
CASES_BYTES = 500_000_000
#: In a spec, with every alias written out.
MOST_VALUES = 100_000
DEEPEST = 30
MOST_CELLS = 100_000
#: In a list of packages that is read line by line.
LONGEST_LINE = 4000
