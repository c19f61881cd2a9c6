"""Each format reads into the checkpoint model, or lays the model out as files."""
