"""The guarded step: all that turns a batch into an update, a report and a checkpoint."""
