"""Files of work, read and written a row at a time."""
