"""From a revision to its results: requests, the jobs that serve them, and the collection of their scores."""
