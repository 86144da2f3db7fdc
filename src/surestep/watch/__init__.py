"""`surestep watch`: a caller of the engine for a script that knows nothing of it."""
