"""The TUI, on Textual. One widget a file; what they show comes from `survey`."""
