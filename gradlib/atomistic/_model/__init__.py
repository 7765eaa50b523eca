"""What a model is: its networks, descriptors and tables, and its tree in a file."""
