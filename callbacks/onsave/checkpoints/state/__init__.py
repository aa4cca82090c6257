"""Training state: how it is found, saved and restored, in the Trainer's layout, for the Trainer and for raw loops."""
