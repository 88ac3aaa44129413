"""Reading a trainer's tensors."""
