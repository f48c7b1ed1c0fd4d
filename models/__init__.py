"""The network, the attribute schema, frame preparation and the stored formats."""
