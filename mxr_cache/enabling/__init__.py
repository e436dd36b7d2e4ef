"""enable(), and what a library has asked of its session."""
