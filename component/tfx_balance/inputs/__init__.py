"""From tables, class folders and TFRecord files to the parts that the writer reads."""
