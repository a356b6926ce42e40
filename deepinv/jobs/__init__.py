"""The public jobs: their settings, their plan and their pipeline."""
