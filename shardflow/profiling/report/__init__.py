"""A report as files, and as text."""
