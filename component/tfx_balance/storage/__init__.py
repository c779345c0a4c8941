"""The file layer: `files` takes a path of any scheme, and passes it to the store that knows that scheme."""
