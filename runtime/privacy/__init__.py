"""Limits on what the vehicle keeps: deletion that reaches every file, and the age limit."""
