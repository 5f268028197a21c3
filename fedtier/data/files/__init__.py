"""Users' files, read into Tables and written back."""

from fedtier.data.files.formats import read
from fedtier.data.files.search import find
from fedtier.data.files.write import write_csv, write_parts

__all__ = ["find", "read", "write_csv", "write_parts"]
