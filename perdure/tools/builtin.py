"""The tools that every session has, in the order the model sees them."""

from perdure.tools.files import patch, read_file, search_files, write_file
from perdure.tools.shell import process, terminal

BUILTIN_TOOLS = (read_file, write_file, patch, search_files, terminal, process)
