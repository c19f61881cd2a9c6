"""The verbs as typed functions, one per file. The command line and the flows take the same parameters."""
