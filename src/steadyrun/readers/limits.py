"""How much is read at once, and how much is refused."""

from steadyrun.errors import BadInput

PIECE = 1 << 20  # bytes read at a time
SAMPLE = 200  # rows from which separator, header and columns are told

RECORD = 50_000_000  # characters in a line, a row or a JSON record
NESTING = 100  # levels of JSON
ROW_LINES = 1_000_000  # lines over which one row's quoted cells may run
COLUMNS = 100_000


def too_long(where: str, what: str) -> BadInput:
    return BadInput(
        f"{where}: this {what} is longer than the limit of {RECORD:,} characters. "
        "Split it, or look for a quote or bracket that is never closed."
    )
