"""When an update runs, and the process that runs it."""
