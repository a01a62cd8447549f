"""Accuracy and compliance on a table with one row per reference, as `compro prepare flickr30k-entities` writes.

    python -m tests.benchmarks.quality feats.h5 test.parquet
    python -m tests.benchmarks.quality feats.h5 test.parquet --model large --only all --rows 500

`--second-tagger` needs spaCy and its model en_core_web_sm.
"""

import json
import random
import re
import time
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import Annotated

import pyarrow as pa
import pyarrow.parquet as pq
import typer

from compro_cli.api import Model, Search
from compro_cli.metrics.ngram import CiderScorer
from compro_cli.metrics.tokenizer import tokenize_caption
from compro_cli.text.names import count_leading_names, list_number_forms
from compro_cli.text.object_phrases import find_object_phrases
from compro_cli.text.synonyms import find_labels_for_name
from compro_cli.text.tagging import TENSES, extract_nouns
from compro_cli.text.words import FUNCTION_WORDS
from tests.benchmarks.tense import derive_penn_tense

REGIONS = ("boxes", "image_size")
ALL_SIGNALS = (*REGIONS, "length_level", "tense")
SAMPLE_ROW_COUNT = 200
# Each of the 200 rare names is one of these nouns, or one given name with one family name.
RARE_NOUNS = """
    ocelot okapi axolotl quokka capybara narwhal pangolin tapir wombat ibex kookaburra cassowary marmoset gharial dugong
    theremin ukulele didgeridoo harpsichord glockenspiel sitar astrolabe sextant zoetrope abacus samovar tagine ramekin
    colander mandoline gazebo pergola yurt ziggurat minaret obelisk trebuchet catamaran rickshaw funicular zeppelin
    kohlrabi rambutan kumquat persimmon jicama baklava focaccia gnocchi pierogi tiramisu croissant café jalapeño crêpe
    piñata smörgåsbord kimono sarong fedora balaclava cummerbund dirndl espadrille R2-D2 C-3PO iPhone eBay AT&T M&M
    Wi-Fi T-Rex 747 4x4 O'Brien McDonald's Kilimanjaro Reykjavík Zürich Kraków
    東京 Москва Ωmega Whiskers Fido Bartholomew
    Xiaoming Quetzalcoatl Ytterbium Volkswagen Lamborghini Tupperware Nintendo Pikachu Chewbacca Gandalf Hogwarts
    C++ Jr. 🐕
"""
GIVEN_NAMES = ["Eileen", "Ngozi", "Søren", "Priya", "Joaquín", "Mei-Ling", "Dmitri", "Fatima", "Kwame", "Siobhán"]
FAMILY_NAMES = ["Collins", "Okafor", "Nguyen", "Müller", "García", "van Dijk", "Tanaka", "O'Neil", "Kowalski", "Patel"]


def format_share(values):
    values = [bool(value) for value in values]
    return f"{sum(values) / len(values):.1%} ({sum(values)} of {len(values)})" if values else "-"


def compute_cider(captions, reference_lists):
    references = [list(map(tokenize_caption, texts)) for texts in reference_lists]
    scorer = CiderScorer(references)
    return 100 * sum(map(scorer.score_caption, map(tokenize_caption, captions), references)) / len(captions)


def repeats_noun(caption):
    nouns = extract_nouns(caption)
    return any(form in nouns[:index] for index, noun in enumerate(nouns) for form in list_number_forms(noun))


def has_names(result):
    names = [name for name in result["mention"] or () if name]
    return count_leading_names(result["caption"] or "", names)[0] == len(names)


class Experiments:
    def __init__(self, model, features_path, rows, output_directory, uses_second_tagger, instances_path):
        self.instances_path = instances_path
        self.model = model
        self.features_path = features_path
        self.rows = rows
        self.output_directory = output_directory
        self.uses_second_tagger = uses_second_tagger

    def caption_rows(self, name, rows, columns, rerank=False, **search_options):
        """Return each of `rows` with the result of captioning its `columns`."""
        controls = pa.table({column: [row[column] for row in rows] for column in ("image_id", *columns)})
        start_time = time.perf_counter()
        table = self.model.caption(self.features_path, controls, search=Search(**search_options), rerank=rerank)
        rate = len(table) / (time.perf_counter() - start_time)
        print(
            f"{name}: {len(table)} rows at {rate:.1f} a second, {len(table) - table['error'].null_count} errors",
            flush=True,
        )
        results = [row | result for row, result in zip(rows, table.to_pylist(), strict=True)]
        if self.output_directory:
            pq.write_table(pa.Table.from_pylist(results), self.output_directory / f"{name}.parquet")
        return results

    def print_accuracy(self, results, reference_lists=None):
        """A row with an error counts as an empty caption."""
        captions = [result["caption"] or "" for result in results]
        reference_lists = reference_lists or [[result["reference"]] for result in results]
        print(f"  CIDEr-D {compute_cider(captions, reference_lists):.1f}")
        print("  compliant", format_share(result["compliant"] for result in results))
        print("  uses a noun twice", format_share(map(repeats_noun, captions)), end="; references ")
        print(format_share(repeats_noun(text) for texts in reference_lists for text in texts))
        print(
            "  ends on a function word",
            format_share(caption.rpartition(" ")[2] in FUNCTION_WORDS for caption in captions),
        )

    @cached_property
    def sample_rows(self):
        return self.rows[:: max(1, len(self.rows) // SAMPLE_ROW_COUNT)][:SAMPLE_ROW_COUNT]

    @cached_property
    def region_results(self):
        return self.caption_rows("regions", self.rows, REGIONS)

    def print_absent_objects(self, results):
        """An object is absent if a phrase names one of COCO's classes, and its image has no such annotation."""
        instances = json.loads(self.instances_path.read_bytes())
        name_by_id = {category["id"]: category["name"] for category in instances["categories"]}
        present_names = defaultdict(set)
        for annotation in instances["annotations"]:
            present_names[annotation["image_id"]].add(name_by_id[annotation["category_id"]])
        class_names = list(name_by_id.values())

        def names_absent_object(result):
            phrases = find_object_phrases(result["caption"] or "")
            matches = (
                {class_names[index] for index in find_labels_for_name(phrase.name, class_names)} for phrase in phrases
            )
            return any(names and names.isdisjoint(present_names[int(result["image_id"])]) for names in matches)

        print("  names an absent COCO class", format_share(map(names_absent_object, results)))

    def measure_none(self, rerank=False):
        references_by_image = defaultdict(list)
        for row in self.rows:
            references_by_image[row["image_id"]].append(row["reference"])
        rows = [{"image_id": image_id} for image_id in references_by_image]
        results = self.caption_rows("rerank" if rerank else "none", rows, (), rerank)
        self.print_accuracy(results, list(references_by_image.values()))
        if self.instances_path:
            self.print_absent_objects(results)

    def measure_rerank(self):
        self.measure_none(rerank=True)

    def measure_regions(self):
        self.print_accuracy(self.region_results)

    def measure_all(self):
        results = self.caption_rows("all", self.rows, ALL_SIGNALS)
        self.print_accuracy(results)
        for column in ("length_ok", "tense_ok"):
            print(f"  {column}", format_share(result[column] for result in results if result[column] is not None))

    def measure_names(self):
        """The references' head nouns are the names, with and without enforcement."""
        rows = [row | {"mention": row["labels"]} for row in self.rows]
        for name, enforce in (("names", True), ("names-unconstrained", False)):
            results = self.caption_rows(name, rows, (*ALL_SIGNALS, "mention"), enforce=enforce)
            self.print_accuracy(results)
            print(
                "  has every name, in order", format_share(has_names(result) for result in results if result["mention"])
            )

    def measure_reversed(self):
        rows = [
            row | {"boxes": row["boxes"][::-1], "mention": row["labels"][::-1]}
            for row in self.rows
            if len(row["labels"] or ()) > 1
        ]
        results = self.caption_rows("reversed", rows, (*REGIONS, "mention"))
        print("  has every name, in order", format_share(has_names(result) for result in results if result["mention"]))

    def measure_rare(self):
        """One name of each row is replaced by a rare word or a proper name."""
        names = RARE_NOUNS.split() + [f"{given} {family}" for given in GIVEN_NAMES for family in FAMILY_NAMES]
        rng = random.Random(0)
        rows = []
        for row, name in zip(rng.sample([row for row in self.rows if row["boxes"]], len(names)), names, strict=True):
            mention = list(row["labels"])
            mention[rng.randrange(len(mention))] = name
            rows.append(row | {"mention": mention})
        results = self.caption_rows("rare", rows, (*REGIONS, "mention"))
        print("  has every name, in order", format_share(has_names(result) for result in results if result["mention"]))

    def measure_tenses(self):
        """Each tense is requested for the same rows, whatever their references have."""
        rows = [row | {"tense": tense} for tense in TENSES for row in self.sample_rows]
        results = self.caption_rows("tenses", rows, (*REGIONS, "tense"))
        for tense in TENSES:
            print(f"  {tense}", format_share(result["tense_ok"] for result in results if result["tense"] == tense))
        if self.uses_second_tagger:
            import spacy

            documents = spacy.load("en_core_web_sm").pipe(result["caption"] + "." for result in results)
            actual = [derive_penn_tense([(token.text, token.tag_) for token in document]) for document in documents]
            for tense in TENSES:
                pairs = zip(results, actual, strict=True)
                print(
                    f"  {tense}, by spaCy",
                    format_share(found == tense for result, found in pairs if result["tense"] == tense),
                )

    def measure_constraints(self):
        """Each row gets a character limit, a prefix, and a ban on the first noun of its reference."""
        rng = random.Random(0)
        rows = [
            row
            | {
                "max_chars": rng.randint(30, 60),
                "prefix": rng.choice(["A photo of", "There is", None]),
                "banned_words": extract_nouns(row["reference"])[:1],
            }
            for row in self.sample_rows
        ]
        results = self.caption_rows("constraints", rows, ("max_chars", "prefix", "banned_words"))
        print("  compliant", format_share(result["compliant"] for result in results))

    def measure_unordered(self):
        rng = random.Random(0)
        rows = []
        for row in self.rows:
            if len(row["boxes"] or ()) > 1:
                order = rng.sample(range(len(row["boxes"])), len(row["boxes"]))
                rows.append(row | {"boxes": [row["boxes"][index] for index in order], "ordered": False, "order": order})
        results = self.caption_rows("unordered", rows, (*REGIONS, "ordered"))
        orders = ([result["order"][index] for index in result["region_order"]] for result in results)
        print("  has the reference's exact order", format_share(order == sorted(order) for order in orders))
        self.print_accuracy(results)

    def measure_grounding(self):
        is_inside = []
        for result in self.region_results:
            spans = {span["set"]: range(span["start"], span["end"]) for span in result["grounding"] or ()}
            for set_index, label in enumerate(result["labels"] or ()):
                offsets = [
                    word.start() for word in re.finditer(r"[\w-]+", result["caption"] or "") if word[0].lower() == label
                ]
                if len(offsets) == 1 and result["labels"].count(label) == 1:
                    is_inside.append(offsets[0] in spans.get(set_index, ()))
        print("  a head noun that occurs once is in its own set's span", format_share(is_inside))


EXPERIMENTS = [name.removeprefix("measure_") for name in vars(Experiments) if name.startswith("measure_")]


def main(
    features_path: Path,
    table_path: Path,
    model: str = "base",
    device: str = "auto",
    precision: str | None = None,
    only: Annotated[list[str] | None, typer.Option(help=f"Repeatable: {', '.join(EXPERIMENTS)}.")] = None,
    rows: Annotated[int | None, typer.Option(help="Use this many evenly spaced rows.")] = None,
    output_directory: Annotated[Path | None, typer.Option(help="Keep each experiment's captions here.")] = None,
    second_tagger: bool = False,
    instances: Annotated[Path | None, typer.Option(help="COCO's instances file, to count absent objects.")] = None,
):
    table_rows = pq.read_table(table_path).to_pylist()
    if rows:
        table_rows = [table_rows[index * len(table_rows) // rows] for index in range(rows)]
    if output_directory:
        output_directory.mkdir(exist_ok=True)
    loaded_model = Model(model, device=device, precision=precision)
    experiments = Experiments(loaded_model, features_path, table_rows, output_directory, second_tagger, instances)
    for name in only or EXPERIMENTS:
        getattr(experiments, f"measure_{name}")()


if __name__ == "__main__":
    typer.run(main)
