"""Thin commands. Each imports what it needs when called, so that the light ones start at once."""
