"""The end of the reader that gives a `tf.data.Dataset`."""
