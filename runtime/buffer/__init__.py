"""The frames that the vehicle keeps, and their labels."""
