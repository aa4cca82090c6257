"""Scores sent to the experiment trackers in `report_to`."""
