"""The commands that start a library, and that compare two of its releases."""
