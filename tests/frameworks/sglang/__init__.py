"""Real SGLang servers, held to the log-probabilities of the trainer's own model."""
