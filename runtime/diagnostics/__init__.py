"""`doctor` and `bench`."""
