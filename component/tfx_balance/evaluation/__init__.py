"""What follows training: a threshold for the scores, and the comparison of a model with its baseline."""
