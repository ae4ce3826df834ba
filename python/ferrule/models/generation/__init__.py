"""Models in PyTorch on the engine: `generate`, and continuous batching."""
