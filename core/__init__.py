"""Errors, files, locks, settings, processes and progress. Nothing here knows about scenes."""
