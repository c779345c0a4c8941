"""The two Beam pipelines: one counts, and one carries out the plan."""
