"""CSV files, Parquet files and tables in memory."""
