"""The checker: every mode on every provider, and audits of existing caches."""
