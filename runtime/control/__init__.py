"""Commands to a daemon or to its state folder."""
