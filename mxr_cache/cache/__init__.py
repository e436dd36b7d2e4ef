"""cached_session(): a cache that an application can ship on."""
