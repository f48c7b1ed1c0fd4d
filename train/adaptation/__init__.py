"""Learning on the vehicle: LFL, and the gate that judges its candidates."""
