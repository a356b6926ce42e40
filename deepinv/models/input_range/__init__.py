"""What a network's weights say of the range of its inputs, and whether a job's fits that."""
