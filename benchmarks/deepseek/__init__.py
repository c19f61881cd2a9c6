"""DeepSeek-V3: dry runs at its true size, and real conversions of a slice with its true widths."""
