"""The download Job's program.

huggingface_hub is imported late: the operator reads these constants without it, and as PID 1 this program would
lose a SIGTERM that came during the import.
"""

MAY_PASS = 1
NEEDS_A_PERSON = 3
