"""The model versions in a state folder, and the one in use."""
