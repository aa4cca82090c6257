"""What every other part needs: errors, messages and safe file writes."""
