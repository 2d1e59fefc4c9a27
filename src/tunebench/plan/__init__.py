"""The plan file, and the fingerprints that say what it was tuned with. Nothing here measures."""
