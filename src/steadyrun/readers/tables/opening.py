"""Opening a table of any format."""

from collections.abc import Iterable
from pathlib import Path

from steadyrun.base.decoding import AnyPath
from steadyrun.errors import BadInput
from steadyrun.readers.formats import kind
from steadyrun.readers.settings import Layout
from steadyrun.readers.tables.arrow import open_arrow
from steadyrun.readers.tables.delimited import open_delimited
from steadyrun.readers.tables.excel import open_excel
from steadyrun.readers.tables.header import USUAL_NAMES
from steadyrun.readers.tables.json_table import open_json
from steadyrun.readers.tables.table import Table, plain_name
from steadyrun.readers.text import choose_encoding


def open_table(
    path: AnyPath, layout: Layout | None = None, names: Iterable[str | None] = ()
) -> Table:
    """Open JSON, Parquet, Arrow, Excel or, whatever the extension, separated text.

    `names` are the columns that the user asked for: a row that holds one is the header.
    """
    path, layout = Path(path), layout or Layout()
    known = USUAL_NAMES | {plain_name(name) for name in names if name and not name.isdecimal()}
    match kind(path):
        case "tokens":
            raise BadInput(f"{path} holds tokens, not a table. Give CSV, TSV, JSON or Parquet.")
        case "parquet" | "arrow" as name:
            return open_arrow(path, name.title())
        case "excel":
            return open_excel(path, layout.header, known)
        case "json":
            return open_json(path, choose_encoding(path, layout.encoding))
        case _:
            return open_delimited(path, choose_encoding(path, layout.encoding), layout, known)
