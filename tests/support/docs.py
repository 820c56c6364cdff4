"""Runs the code in the manual."""

import re

from .processes import ROOT


def code_blocks(page, language="python"):
    text = (ROOT / page).read_text("utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def run_page(page, namespace, keep=bool):
    """Execute the page's Python blocks in order, in `namespace`, which supplies the names that they assume.

    `keep` picks the blocks to run by their text.
    """
    blocks = [block for block in code_blocks(page) if keep(block)]
    assert blocks, f"{page} has no Python to run"
    for number, block in enumerate(blocks, 1):
        exec(compile(block, f"{page}, block {number}", "exec"), namespace)
    return namespace
