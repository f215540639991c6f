"""What dialogues show: turn-taking statistics and figures. NumPy, and Matplotlib to draw."""
