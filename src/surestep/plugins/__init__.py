"""What runs beside the engine and owns its state: the average, rollback, the log, spikes and the checks."""
