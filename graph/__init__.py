"""The IR that users build: values, ops and their type rules. Each op's function checks its operands."""

from . import value as value  # first, as it and the ops import each other
