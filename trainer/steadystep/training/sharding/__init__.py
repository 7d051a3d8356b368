"""State that is spread over the workers: who holds which part, and how a step updates it."""
