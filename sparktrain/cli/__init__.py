"""The `sparktrain` command. Its flags and job files are public; these modules are not."""
