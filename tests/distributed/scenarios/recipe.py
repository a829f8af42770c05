"""Runs the page on sharded models as it is written. Its own assertions are the checks."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[3] / "docs" / "guides" / "sharded.md"


def sharded():
    blocks = re.findall(r"^```python\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE)
    script = "\n".join(blocks)
    assert "assert" in script
    exec(compile(script, str(PAGE), "exec"), {"__name__": "recipe"})
