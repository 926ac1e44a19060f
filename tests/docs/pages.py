"""The manual's pages, and their code blocks."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PATHS = {path.name: path for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
BLOCK = re.compile(r"^ *(?:```|~~~)[^\n]*\n(.*?)^ *(?:```|~~~)$", re.DOTALL | re.MULTILINE)


class Page:
    def __init__(self, name):
        self.text = PATHS[name].read_text()
        self.unused = BLOCK.findall(self.text)

    def block(self, words, changes=None):
        """The first unused block with these words. `changes` fit it to one small machine."""
        found = [block for block in self.unused if words in block]
        assert found, f"no block is left that has {words!r}"
        self.unused.remove(text := found[0])
        for old, new in (changes or {}).items():
            assert old in text, f"{old!r} is not in:\n{text}"
            text = text.replace(old, str(new))
        return text
