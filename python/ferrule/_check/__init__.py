"""`ferrule check`: tests each operator on inputs drawn from its own contract."""
