"""Print a CSV of sayings and their categories, from Debian's package `fortunes`."""

import csv
import random
import sys
from pathlib import Path

FORTUNES = Path("/usr/share/games/fortunes")
CATEGORIES = ["art", "computers", "men-women", "politics", "science", "work"]
ROWS = 400  # of each category

labels = {}  # by text, so that no saying can be in both the training and the test rows
for category in CATEGORIES:
    sayings = (FORTUNES / category).read_text(encoding="utf-8").strip("%\n").split("\n%\n")
    for saying in random.Random(0).sample(sayings, ROWS):
        labels[" ".join(saying.split())] = category
csv.writer(sys.stdout).writerows([("text", "label"), *labels.items()])
