"""Opening a table of any format."""

from collections.abc import Iterable
from pathlib import Path

from steadyrun.errors import BadInput
from steadyrun.recipes.reading.charsets import choose_encoding
from steadyrun.recipes.reading.delimited import open_delimited
from steadyrun.recipes.reading.json_table import open_json
from steadyrun.recipes.reading.parquet import open_parquet
from steadyrun.recipes.reading.paths import kind
from steadyrun.recipes.reading.raw import AnyPath
from steadyrun.recipes.reading.settings import Layout
from steadyrun.recipes.reading.table import Table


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
