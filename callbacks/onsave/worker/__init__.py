"""The processes that do a run's work beside training, and `reconcile`, which all of them run."""
