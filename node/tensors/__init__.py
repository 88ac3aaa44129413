"""All that knows torch: copying, casting, module names, LoRA, and writing into a live model."""
