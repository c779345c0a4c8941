"""What balancing does for a model, measured on public data. See docs/evidence/experiments.md."""
