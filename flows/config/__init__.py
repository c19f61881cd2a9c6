"""The configs of `run`, `sweep` and `serve`: a flow, its parameters, and when and where it runs."""
