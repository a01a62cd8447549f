import pytest

from compro_cli.progress import escape_control_characters, log


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\x1b]0;title\x07", r"\x1b]0;title\x07"),
        ("a\r\nb\x9b2J", r"a\r\nb\x9b2J"),
        ("\u202egpj.exe\udcff", r"\u202egpj.exe\udcff"),
        ("café 猫 C:\\images 100%", "café 猫 C:\\images 100%"),
    ],
)
def test_escape_control_characters(text, expected):
    assert escape_control_characters(text) == expected


def test_log_escapes_message_and_arguments_for_any_handler(caplog):
    log.warning("\x1b[1m %s", "100%\x1b[2J")
    assert caplog.messages == [r"\x1b[1m 100%\x1b[2J"]
