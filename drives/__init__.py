"""Recorded drives, offline."""
