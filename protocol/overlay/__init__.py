"""Which members are a node's neighbours, and how much each may ask of it."""
