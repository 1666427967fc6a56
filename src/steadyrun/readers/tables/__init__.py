"""Rows with named cells, from delimited text, JSON or Parquet."""
