"""Sends scores to the experiment trackers in `report_to`. A tracker's library is imported only when it is used."""
