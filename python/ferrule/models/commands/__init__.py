"""The subcommands that need transformers."""
