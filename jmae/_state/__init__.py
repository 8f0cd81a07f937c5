"""The state classes, their metadata (statistic, layout and settings), and their display."""
