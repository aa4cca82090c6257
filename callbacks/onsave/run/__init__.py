"""What runs in the training process: the checkpoint manager, the checks before step 1, and the worker's supervisor."""
