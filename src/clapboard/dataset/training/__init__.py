"""What trainers need beyond the dataset format: statistics of relative actions, and configurations."""
