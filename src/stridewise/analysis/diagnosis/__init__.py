"""Say what went wrong in a run, from its stored records. Each diagnosis is one function, and `watch` lists them."""
