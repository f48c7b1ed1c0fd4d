"""Learning on the vehicle: buffer, schedule, update, gate and versions."""
