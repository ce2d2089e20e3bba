"""Number formats: names, bit layouts, casts and storage packings."""
