"""Results that show themselves: as plain text, and in a notebook as HTML."""

from __future__ import annotations

from typing import Any

from cuonnx.views import html, text
from cuonnx.views.parts import View


class Report:
    def to_dict(self) -> dict[str, Any]:
        """All of it, as plain data."""
        raise NotImplementedError

    def to_text(self, *, full: bool = False) -> str:
        """`full` adds the parts that the HTML has folded away."""
        return text.render(self._view(), full=full)

    def to_html(self) -> str:
        return html.render(self._view())

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        return self.to_html()

    def _view(self) -> View:
        raise NotImplementedError
