"""Evaluation of caption tables: the corpus that `score` measures and the page that `report` writes."""
