"""The TFX layer: it checks arguments, resolves artifacts and calls the packages below it."""
