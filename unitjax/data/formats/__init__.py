"""Files to arrays and settings, one file for each format."""
