"""Full-text search over titles, prompts and answers."""
