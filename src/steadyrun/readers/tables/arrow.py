"""Parquet and Arrow, a few rows at a time."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from steadyrun.base.decoding import open_bytes
from steadyrun.errors import BadInput, require
from steadyrun.readers import limits
from steadyrun.readers.tables.table import Row, Table, column_names

_BATCH = 256
_RATIO = 2000  # a column that repeats one long prompt takes up next to nothing


def open_arrow(path: Path, name: str) -> Table:
    """`name` is Parquet or Arrow."""
    with _opened(path, name) as (schema, _):
        columns = column_names(schema.names)

    def rows() -> Iterator[Row]:
        numbers, allowed = itertools.count(1), limits.unpacked(path, _RATIO)
        with _opened(path, name) as (_, batches):
            for batch in batches:
                batch.validate(full=True)
                if (allowed := allowed - batch.nbytes - 50 * len(batch)) < 0:
                    raise MemoryError
                for start in range(0, len(batch), _BATCH):
                    lists = [_cells(column) for column in batch.slice(start, _BATCH).columns]
                    for cells, number in zip(zip(*lists, strict=True), numbers, strict=False):
                        if any(cell is not None for cell in cells):
                            yield Row(path, number, dict(zip(columns, cells, strict=True)))

    return Table(path, columns, True, name, rows)


def _cells(column: Any) -> list[Any]:
    if not hasattr(column, "dictionary"):
        return list(column.to_pylist())
    # The rows share each category's text, which may be long.
    indices = column.indices.to_pylist()
    values = {at: column.dictionary[at].as_py() for at in set(indices) - {None}}
    return [values.get(at) for at in indices]


@contextlib.contextmanager
def _opened(path: Path, name: str) -> Iterator[tuple[Any, Iterator[Any]]]:
    """The schema and the batches."""
    arrow = require("pyarrow", "parquet")
    with open_bytes(path) as file:
        try:
            yield _parquet(path, file) if name == "Parquet" else _ipc(arrow, file)
        except MemoryError:
            raise limits.too_packed(path) from None
        except (arrow.ArrowException, OSError, ValueError, OverflowError) as error:
            reason = " ".join(str(error).split())[:200]
            raise BadInput(
                f"{path} is not a whole {name} file ({reason}). Copy it again."
            ) from None


def _parquet(path: Path, file: Any) -> tuple[Any, Iterator[Any]]:
    opened = require("pyarrow.parquet", "parquet").ParquetFile(
        file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
    )
    groups = map(opened.metadata.row_group, range(opened.num_row_groups))
    chunks = [group.column(at) for group in groups for at in range(group.num_columns)]
    if sum(c.total_uncompressed_size + 50 * c.num_values for c in chunks) > limits.unpacked(
        path, _RATIO
    ):
        raise MemoryError
    # Every row of a batch may hold its own copy of a dictionary's longest value.
    longest = max(map(_dictionary_size, chunks), default=0)
    size = max(1, min(_BATCH, limits.UNPACKED // max(longest, 1)))
    return opened.schema_arrow, opened.iter_batches(size, use_threads=False)


def _dictionary_size(chunk: Any) -> int:
    """An estimate, from how well the whole chunk is packed."""
    if not chunk.has_dictionary_page:
        return 0
    packed = chunk.data_page_offset - chunk.dictionary_page_offset
    return int(packed * chunk.total_uncompressed_size / max(chunk.total_compressed_size, 1))


def _ipc(arrow: Any, file: Any) -> tuple[Any, Iterator[Any]]:
    """Feather is Arrow's file format, and `save_to_disk` writes its stream format."""
    if not file.peek(6).startswith(b"ARROW1"):
        reader = arrow.ipc.open_stream(file)
        return reader.schema, iter(reader)
    reader = arrow.ipc.open_file(file)
    return reader.schema, map(reader.get_batch, range(reader.num_record_batches))
