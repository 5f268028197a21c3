"""Text files, workbooks and Parquet, read as columns."""
