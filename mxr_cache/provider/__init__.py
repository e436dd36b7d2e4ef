"""How the providers differ: finding the library, choosing a GPU and opening a session."""
