import re
import runpy


def test_the_page_of_keys_is_what_the_code_says_and_explains_every_key():
    script = runpy.run_path("scripts/document_keys.py")
    page = script["page"]()
    assert re.findall(r"^\| `(\w+)`.*\|  \|$", page, re.MULTILINE) == []
    assert script["PAGE"].read_text(encoding="utf-8") == page, "run python scripts/document_keys.py"
