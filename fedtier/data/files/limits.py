"""How large a user's file may be. docs/files.md lists these."""

COLUMNS = 5_000
CELL = 131_072  # characters; the `csv` module stops at the same length
LINE = 2_000_000  # bytes
UNPACKED = 8 * 2**30  # bytes of a compressed table, of an .npz file's arrays, or of a folder's resized images
WORKBOOK = 2**30  # bytes of an unpacked workbook, which is held in memory several times over
WORKBOOK_CELLS = 50_000_000  # from A1 to the last cell in use
PIXELS = 64_000_000  # of one image
