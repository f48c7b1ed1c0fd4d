"""What the daemon tells others: its topics, its metrics and its state for systemd."""
