"""The sequence of a step, from the gradients to the update, and what it is made of."""
