"""Declared operators in PyTorch's dispatcher, autograd and compiler."""

# Importing PyTorch loads the built-in library, which needs this package's modules whole. So it goes first.
import torch  # noqa: F401
