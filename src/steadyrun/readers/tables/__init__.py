"""Rows with named cells, from delimited text, JSON, Parquet, Arrow or Excel."""
