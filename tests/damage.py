"""Damaging files, and seeing what has changed."""


def flipped(content, at, bit=0):
    return content[:at] + bytes([content[at] ^ 1 << bit]) + content[at + 1 :]


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}
