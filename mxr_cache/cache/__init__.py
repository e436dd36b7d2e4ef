"""cached_session(): entries that never change, and the sessions that run on them."""
