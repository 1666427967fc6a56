"""Opening a table of any format."""

from collections.abc import Iterable
from pathlib import Path

from steadyrun.errors import BadInput
from steadyrun.readers.charsets import choose_encoding
from steadyrun.readers.paths import kind
from steadyrun.readers.raw import AnyPath
from steadyrun.readers.settings import Layout
from steadyrun.readers.tables.delimited import open_delimited
from steadyrun.readers.tables.json_table import open_json
from steadyrun.readers.tables.parquet import open_parquet
from steadyrun.readers.tables.table import Table


def open_table(
    path: AnyPath, layout: Layout | None = None, names: Iterable[str | None] = ()
) -> Table:
    """Open JSON, Parquet or, whatever the extension, separated text.

    `names` are the columns that the user asked for: a row that holds one is the header.
    """
    path, layout = Path(path), layout or Layout()
    match kind(path):
        case "tokens":
            raise BadInput(f"{path} holds tokens, not a table. Give CSV, TSV, JSON or Parquet.")
        case "parquet":
            return open_parquet(path)
        case "json":
            return open_json(path, choose_encoding(path, layout.encoding))
        case _:
            spelled = [name for name in names if name and not name.isdecimal()]
            encoding = choose_encoding(path, layout.encoding)
            return open_delimited(path, encoding, layout.separator, layout.header, spelled)
