"""Real inference servers for memory tests, with no weights and no network."""
