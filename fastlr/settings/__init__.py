"""What the user can set, and the plan that is made of it."""
