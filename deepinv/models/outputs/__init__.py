"""What a network returns, and what that means. Each kind of output has a file here."""
