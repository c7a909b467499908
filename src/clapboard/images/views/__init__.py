"""What a camera sees apart from objects, the arm and the lighting, and whether that has changed."""
