"""CSV files: `header` finds the columns, `blocks` cuts the text, `rows` parses it, and `columns` gives it types."""
