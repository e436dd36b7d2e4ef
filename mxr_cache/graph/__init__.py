"""What a model declares, what flows where in it, inputs for it, and comparing arrays. It opens no session."""
