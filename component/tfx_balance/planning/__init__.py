"""From settings and counts to an explicit plan. No TensorFlow, Beam or TFX."""
