"""The maths grader. Importing it loads neither SymPy nor torch."""

from .boxes import final_answer, last_box
from .grader import grade, grade_many, timeout_count, unreadable_golds

__all__ = ["final_answer", "grade", "grade_many", "last_box", "timeout_count", "unreadable_golds"]
