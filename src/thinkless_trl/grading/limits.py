"""What one answer may cost. Past any of these it is wrong."""

MAX_CHARACTERS = 1000
MAX_NESTING = 20
CPU_SECONDS = 3.0
MEMORY_BYTES = 2**30
