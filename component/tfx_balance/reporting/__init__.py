"""Statistics, findings and the report."""
