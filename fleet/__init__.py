"""Many vehicles: what each saw and learned, and one model from all of it."""
