"""What a trainee is trained on: a task from flags, from the family, or the user's own."""
