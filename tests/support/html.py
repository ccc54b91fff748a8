"""Parses the HTML reports."""

from html.parser import HTMLParser


class ParsedPage(HTMLParser):
    """The tag names, the stripped text nodes and the `src` and `href` URLs of the HTML file at `path`."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.urls = set(), set(), []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.texts.add(text.strip())
