"""The one reader of people's files, for every recipe. It streams, and imports no torch."""

from steadyrun.readers.account import Account, label
from steadyrun.readers.dialogue import as_text
from steadyrun.readers.documents import Document, Documents, Part, read_documents
from steadyrun.readers.formats import kind
from steadyrun.readers.paths import digest, find_files, named, scored_files
from steadyrun.readers.settings import Reading, separator_character
from steadyrun.readers.tables.frames import nested
from steadyrun.readers.tables.opening import open_table
from steadyrun.readers.tables.table import TEXT_NAMES, Row, Table
from steadyrun.readers.text import filled_lines, read_lines, read_text

VERSION = 3  # part of the keys of caches: raise it when any file comes to be read otherwise

__all__ = [
    "TEXT_NAMES",
    "VERSION",
    "Account",
    "Document",
    "Documents",
    "Part",
    "Reading",
    "Row",
    "Table",
    "as_text",
    "digest",
    "filled_lines",
    "find_files",
    "kind",
    "label",
    "named",
    "nested",
    "open_table",
    "read_documents",
    "read_lines",
    "read_text",
    "scored_files",
    "separator_character",
]
