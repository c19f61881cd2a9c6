"""Names the causes of lost time: which ranks or host, doing what, in which steps, and at what cost."""
