"""Forward-mode derivatives that can be trained on."""
