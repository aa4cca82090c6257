"""`onsave launch` and `onsave.launch`. A package named `launch` would hide that function."""
