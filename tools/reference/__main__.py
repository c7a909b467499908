"""Write the generated pages of docs/reference."""

from tools.reference.pages import build_pages

for path, text in build_pages().items():
    path.write_text(text, encoding="utf-8")
