"""From a command's data to rows: an Arrow table if the files are small, or else a DataFrame."""
