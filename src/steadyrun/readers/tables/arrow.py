"""Parquet and Arrow, a few rows at a time."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from steadyrun.errors import require
from steadyrun.readers import limits
from steadyrun.readers.formats import open_binary
from steadyrun.readers.tables.table import Row, Table, column_names

_BATCH = 256
_RATIO = 2000  # a column that repeats one long prompt takes up next to nothing
_CELL = 50  # bytes that a value takes in Python, however small it is in the file


def open_arrow(path: Path, name: str) -> Table:
    """`name` is Parquet or Arrow."""
    read = _parquet if name == "Parquet" else _ipc
    with open_binary(path, f"{name} file") as file:
        columns = column_names(read(path, file)[0].names)

    def rows() -> Iterator[Row]:
        numbers, size = itertools.count(1), 0
        with open_binary(path, f"{name} file") as file:
            for batch in read(path, file)[1]:
                batch.validate(full=True)
                size += batch.nbytes + _CELL * len(batch)
                limits.check_unpacked(path, size, _RATIO)
                for start in range(0, len(batch), _BATCH):
                    lists = map(_cells, batch.slice(start, _BATCH).columns)
                    for cells, number in zip(zip(*lists, strict=True), numbers, strict=False):
                        if cells.count(None) < len(cells):
                            yield Row(path, number, dict(zip(columns, cells, strict=True)))

    return Table(path, columns, True, name, rows)


def _cells(column: Any) -> list[Any]:
    if not hasattr(column, "dictionary"):
        return list(column.to_pylist())
    # The rows share each category's text, which may be long.
    indices = column.indices.to_pylist()
    values = {at: column.dictionary[at].as_py() for at in set(indices) - {None}}
    return [values.get(at) for at in indices]


def _parquet(path: Path, file: Any) -> tuple[Any, Iterator[Any]]:
    """The schema and the batches."""
    opened = require("pyarrow.parquet", "parquet").ParquetFile(
        file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
    )
    groups = map(opened.metadata.row_group, range(opened.num_row_groups))
    chunks = [group.column(at) for group in groups for at in range(group.num_columns)]
    size = sum(chunk.total_uncompressed_size + _CELL * chunk.num_values for chunk in chunks)
    limits.check_unpacked(path, size, _RATIO)
    # Every row of a batch may hold its own copy of a dictionary's longest value.
    longest = max((_dictionary_size(c) for c in chunks if c.has_dictionary_page), default=0)
    rows = max(1, min(_BATCH, limits.UNPACKED // max(longest, 1)))
    return opened.schema_arrow, opened.iter_batches(rows, use_threads=False)


def _dictionary_size(chunk: Any) -> int:
    """An estimate, from how well the whole chunk is packed."""
    packed = chunk.data_page_offset - chunk.dictionary_page_offset
    return int(packed * chunk.total_uncompressed_size / max(chunk.total_compressed_size, 1))


def _ipc(path: Path, file: Any) -> tuple[Any, Iterator[Any]]:
    """Feather is Arrow's file format, and `save_to_disk` writes its stream format."""
    ipc = require("pyarrow.ipc", "parquet")
    if not file.peek(6).startswith(b"ARROW1"):
        reader = ipc.open_stream(file)
        return reader.schema, iter(reader)
    reader = ipc.open_file(file)
    return reader.schema, map(reader.get_batch, range(reader.num_record_batches))
