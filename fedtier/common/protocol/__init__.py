"""What a parent and a child say to each other, and how they keep their models in step."""
