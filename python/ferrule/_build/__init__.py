"""From a manifest to a built library, and its cache. Nothing here imports PyTorch."""
