"""tf.Example and TFRecord, to and from columns. No other layer knows their bytes."""
