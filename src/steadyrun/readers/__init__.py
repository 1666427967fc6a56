"""The one reader of people's files, for every recipe. It streams, and imports no torch."""

from steadyrun.readers.dialogue import as_text
from steadyrun.readers.documents import Documents, read_documents
from steadyrun.readers.parts import Document, Part
from steadyrun.readers.paths import digest, find_files, kind, named
from steadyrun.readers.settings import Reading, separator_character
from steadyrun.readers.tables.opening import open_table
from steadyrun.readers.tables.table import TEXT_NAMES, Row, Table
from steadyrun.readers.text import read_lines, read_text

__all__ = [
    "TEXT_NAMES",
    "Document",
    "Documents",
    "Part",
    "Reading",
    "Row",
    "Table",
    "as_text",
    "digest",
    "find_files",
    "kind",
    "named",
    "open_table",
    "read_documents",
    "read_lines",
    "read_text",
    "separator_character",
]
