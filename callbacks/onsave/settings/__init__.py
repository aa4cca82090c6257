"""onsave's own recipe keys: reads them from YAML and validates them. Imports no torch."""
