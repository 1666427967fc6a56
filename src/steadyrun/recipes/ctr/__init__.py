"""Click prediction, and any other yes-or-no label of a table of numbers and categories."""
