"""The file systems behind a `Folder`: this machine's disk, fsspec's and Spark's."""
