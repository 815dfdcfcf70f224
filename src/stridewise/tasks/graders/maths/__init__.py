"""Grade mathematical answers."""
