"""Putting another model on a vehicle, and going back to the one before."""
