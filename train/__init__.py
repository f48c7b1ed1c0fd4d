"""Labelled data, KAA, CAL, LFL, metrics and reports."""
