"""The libraries that run a bundle, behind one interface."""
