"""A job is a command, resources, a launcher and a scheduler."""
