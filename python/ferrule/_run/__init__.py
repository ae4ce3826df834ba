"""Runs an exported model. Nothing here imports PyTorch or transformers."""
