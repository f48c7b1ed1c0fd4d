"""Who gave a label, and whose word counts for more."""

from ...data import tables

TEACHER, PROGRAM, PERSON = 0, 1, 2

TEACHER_ORIGIN = tables.TEACHER
COMMAND_LINE = "cli"
CONSOLE = "console"
IMPORT_PREFIX = "import:"


def rank_of(origin: str) -> int:
    if origin in (COMMAND_LINE, CONSOLE) or origin.startswith(IMPORT_PREFIX):
        return PERSON
    return TEACHER if origin == TEACHER_ORIGIN else PROGRAM
