"""The Trainer's callbacks, and the ways to attach them."""
