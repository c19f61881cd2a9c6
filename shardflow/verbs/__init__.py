"""The verbs as typed functions. The command line and the flows take the same parameters."""
