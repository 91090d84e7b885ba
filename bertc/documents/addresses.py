"""Finding URLs in Chinese prose, where no space marks their end."""

import re
from collections.abc import Iterator

from bertc.documents.coverage import HAN_RUN, Reason, Span
from bertc.text.han import HAN_PATTERN

_URL = re.compile(
    rf"""(?: (?:https?|ftp|file):// | www\. )
        # In a host, Han characters make a label before a dot, or an internationalized top-level domain.
        (?: [A-Za-z0-9_:@%.-]
          | (?<=://|ww\.) {HAN_PATTERN}{{1,20}}+ (?=[A-Za-z0-9-]*+\.\w)
          | (?<=\.) {HAN_PATTERN}{{1,20}}+ (?=\.[A-Za-z]|/)
          | (?<=\.) (?:中国|中國|公司|网络|网址) (?!{HAN_PATTERN}) )*+
        (?: [/?\#]
            (?: (?! [,;:!)\]'] {HAN_PATTERN} | (?<=[A-Za-z0-9/]) [.(] {HAN_PATTERN}++ (?![)]|\.[A-Za-z])
                  | \.(?:s?html?|php|aspx?|jsp|pdf|docx?|xlsx?|zip|md|txt|png|jpe?g) {HAN_PATTERN} )
                [^\s<>"，。；：！？、（）“”‘’《》「」『』【】…—] )*+
        )?""",
    re.VERBOSE | re.IGNORECASE,
)


def find_addresses(text: str, start: int, end: int) -> Iterator[Span]:
    """Yield the spans of the URLs in `text[start:end]`.

    From its first Han character on, a URL may be the prose that follows it, so that span is ambiguous.
    """
    for url in _URL.finditer(text, start, end):
        first_run = HAN_RUN.search(text, *url.span())
        yield url.start(), first_run.start() if first_run else url.end(), Reason.ADDRESS
        if first_run:
            yield first_run.start(), url.end(), Reason.AMBIGUOUS_ADDRESS
