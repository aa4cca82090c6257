"""The Ray back end. Its modules import Ray only when they use it, because Ray is optional and slow to import."""
