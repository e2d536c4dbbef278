import random

import pytest

from baton_core.errors import StartupError
from baton_core.text_files import decode_text, read_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_is_read_exactly_however_odd_it_looks(encoding):
    """With its usual sampling, charset-normalizer misreads about one in a hundred of these."""
    rng = random.Random(0)
    for _ in range(500):
        text = "".join(rng.choices("éü—☃缓存🚀｜▁ĠĊÃ©ßñ¿€“\u2028я a{}", k=rng.randint(0, 12)))
        assert decode_text(text.encode(encoding), "it") == text


@pytest.mark.parametrize("text", ["café", "Müller zahlt 5 €", "“x” – y", "£5", "½ × 3"])
def test_what_is_not_utf_8_is_windows_1252(text):
    assert decode_text(text.encode("cp1252"), "it") == text


def test_line_ends_become_newlines_unless_they_are_to_be_kept():
    assert decode_text(b"a\r\nb\rc\n", "it") == "a\nb\nc\n"
    assert decode_text(b"a\r\nb\rc\n", "it", newline="") == "a\r\nb\rc\n"


def test_a_file_that_cannot_be_read_is_named(tmp_path):
    path = tmp_path / "weights"
    with pytest.raises(StartupError, match="weights cannot be read: No such file"):
        read_text(path)
    path.write_bytes(b"text, then \x81\x8d")
    with pytest.raises(StartupError, match="weights is not text"):
        read_text(path)
