"""Cameras and files in, prepared frames out."""
