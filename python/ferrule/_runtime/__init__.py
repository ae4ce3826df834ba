"""libferrule's structs and functions. Nothing here imports PyTorch."""
