"""One module for each program that can load its weights through Tensorlift."""

__all__: list[str] = []
