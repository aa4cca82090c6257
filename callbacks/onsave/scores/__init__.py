"""What a job leaves behind, its scores and its answers, and the statistics that compare two jobs."""
