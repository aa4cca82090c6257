"""What every other package needs: errors, logging, atomic file writes, processes and the ranking of scores."""
