"""The model that every format reads into and is laid out from. It knows nothing of storage."""
