"""How `TrainStep` splits a batch: the loss where that is exact, and otherwise the calls of the model."""
