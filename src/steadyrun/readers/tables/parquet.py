"""Parquet, a few rows at a time."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from steadyrun.errors import BadInput, require
from steadyrun.readers.raw import open_bytes
from steadyrun.readers.tables.table import Row, Table, column_names

_BATCH = 256


def open_parquet(path: Path) -> Table:
    with _opened(path) as file:
        columns = column_names(file.schema_arrow.names)

    def rows() -> Iterator[Row]:
        with _opened(path) as file:
            number = 0
            for batch in file.iter_batches(_BATCH, use_threads=False):
                for cells in zip(*(column.to_pylist() for column in batch.columns), strict=True):
                    number += 1
                    if any(cell is not None for cell in cells):
                        yield Row(path, number, dict(zip(columns, cells, strict=True)))

    return Table(path, columns, True, "Parquet", rows)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    arrow, parquet = require("pyarrow", "parquet"), require("pyarrow.parquet", "parquet")
    with open_bytes(path) as file:
        try:
            yield parquet.ParquetFile(
                file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
            )
        except (arrow.ArrowException, OSError, ValueError, OverflowError) as error:
            reason = " ".join(str(error).split())[:200]
            raise BadInput(
                f"{path} is not a whole Parquet file ({reason}). Copy it again."
            ) from None
