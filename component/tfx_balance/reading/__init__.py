"""From an artifact to a tf.data.Dataset. Imports neither TFX nor Beam."""
