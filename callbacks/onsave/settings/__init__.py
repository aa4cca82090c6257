"""Recipe keys, validated."""
