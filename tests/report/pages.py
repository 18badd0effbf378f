"""What a browser would make of a page."""

from html.parser import HTMLParser

HOSTILE = ["<script>alert(1)</script>", '=1+1 "$\\frac{$', "_<img src=x>{{ 7*7 }} 女"]


class Page(HTMLParser):
    def __init__(self, path_or_text):
        super().__init__()
        self.tags, self.addresses, self.headings, self._pieces = [], [], [], []
        self.source = (
            path_or_text if isinstance(path_or_text, str) else path_or_text.read_text("utf-8")
        )
        self.feed(self.source)
        self.text = " ".join(" ".join(self._pieces).split())

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.addresses += [value for name, value in attrs if name in {"src", "href", "srcset"}]

    def handle_data(self, data):
        self._pieces.append(data)
        if self.tags[-1:] == ["h2"] and data.strip():
            self.headings.append(data)

    @property
    def is_inert(self):
        """It runs nothing and fetches nothing."""
        embedded = all(address.startswith("data:") for address in self.addresses)
        styles_fetch = "url(" in self.source or "@import" in self.source
        return embedded and not styles_fetch and not {"script", "iframe", "object"} & {*self.tags}
