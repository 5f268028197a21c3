"""Users' files, read into Tables and written back."""

from fedtier.data.files.formats import find, read

__all__ = ["find", "read"]
