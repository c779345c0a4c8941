"""The writer. `count` reads the input, `cut` gives each record its split and rank, and `store` writes it there."""
