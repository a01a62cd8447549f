from compro_cli.commands.terminal import TerminalWriter
from compro_cli.signals.results import CaptionResult
from compro_cli.tables.chunk import Chunk


def test_terminal_writer_shows_constraints_checks_and_ranks(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    row = {"image_id": "park", "regions": [1, 2], "mention": ["dog", None], "prefix": "A\x1b[2J"}
    scores = {"regions_ok": False, "wording_ok": True}
    results = [CaptionResult("A\x1b[2J cat", scores=scores, rank=rank).to_row(0) for rank in range(2)]
    TerminalWriter().write_chunk(Chunk([0, 0], [row, row]), results)
    output = capsys.readouterr().out
    expected_counts = {"mention dog, -": 1, "prefix A": 1, "rank 1": 1, "regions missed": 2, "wording ok": 2, "\x1b": 0}
    assert {text: output.count(text) for text in expected_counts} == expected_counts
