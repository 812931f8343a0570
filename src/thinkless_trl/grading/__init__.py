"""The maths grader. Importing it loads neither SymPy nor torch."""

from .boxes import final_answer, last_box
from .golds import unreadable_golds
from .grader import grade, grade_many, timeout_count

__all__ = ["final_answer", "grade", "grade_many", "last_box", "timeout_count", "unreadable_golds"]
