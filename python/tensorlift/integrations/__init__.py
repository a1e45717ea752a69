"""One module for each program that can load its weights through Tensorlift."""
