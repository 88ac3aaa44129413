"""What a model is to the codec: dtypes, a layout cut into blocks, and arrays seen as blocks."""
