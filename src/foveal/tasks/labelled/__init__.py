"""What the tasks that learn from masks or polygons share. It is not a task itself."""
