"""A function for each table in the docs, by that table's name."""

from . import faults, learning, speed, training
from .rows import DOCS, TABLES

__all__ = ["DOCS", "TABLES", "faults", "learning", "speed", "training"]
