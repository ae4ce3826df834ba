"""A module's own code, as a program that runs in C. Nothing here knows any model by name."""
