import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_readmes_program_runs(stoker):
    (program,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, env=stoker.env, capture_output=True, text=True, check=True)

    assert done.stdout == "hello\n"


def test_every_link_between_the_docs_leads_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [
        page.parent / target
        for page in pages
        for target in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())
    ]

    assert links
    assert [link for link in links if not link.exists()] == []
