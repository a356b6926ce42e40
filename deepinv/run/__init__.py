"""What a job leaves behind: its folder, metrics, pictures and messages."""
