"""The verdict on a step, and all that follows from it."""
