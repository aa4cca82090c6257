"""What happens to a checkpoint after it is saved. Apart from `intake`, this runs in the worker or in a command."""
