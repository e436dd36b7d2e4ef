"""The cache folder: keys, entries, usage records, eviction and earlier formats. It knows files, and no session."""
