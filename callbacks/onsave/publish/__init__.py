"""From a recorded save to a verified revision, and the policies that act on revisions."""
