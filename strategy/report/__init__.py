"""An explanation as one self-contained HTML page."""

from .document import embedded, page

__all__ = ["embedded", "page"]
