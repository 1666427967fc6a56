"""The one reader of people's files, for every recipe. It streams, and imports no torch."""

from steadyrun.recipes.reading.dialogue import as_text
from steadyrun.recipes.reading.documents import Documents, read_documents
from steadyrun.recipes.reading.opening import open_table
from steadyrun.recipes.reading.parts import Document, Part
from steadyrun.recipes.reading.paths import digest, find_files, kind, named
from steadyrun.recipes.reading.settings import Reading, separator_character
from steadyrun.recipes.reading.table import TEXT_NAMES, Row, Table
from steadyrun.recipes.reading.text import read_lines, read_text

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
