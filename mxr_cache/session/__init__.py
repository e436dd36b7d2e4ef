"""cached_session(): the model that sessions share, its loaded programs, and I/O binding."""
