"""Copy, inspect and fold any ``nn.Module``, without changing the user's own."""
