"""METEOR and SPICE, computed by the Java programs that pycocoevalcap bundles."""

import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib.util import find_spec
from typing import Any

from compro_cli.errors import ComproError
from compro_cli.metrics.tokenizer import Tokens

TokenizedItem = tuple[Tokens, Sequence[Tokens]]  # A hypothesis and its references.


def require_java(metric_name: str) -> None:
    """Raise ComproError, naming `metric_name`, unless pycocoevalcap and a Java runtime are installed."""
    if find_spec("pycocoevalcap") is None:
        raise ComproError(f"{metric_name} requires pycocoevalcap; install it with `pip install 'compro[java]'`")
    if shutil.which("java") is None:
        raise ComproError(f"{metric_name} requires Java, but there is no `java` on the PATH; install a Java runtime")


def compute_meteor(items: Sequence[TokenizedItem]) -> float:
    from pycocoevalcap.meteor.meteor import Meteor

    scorer = Meteor()
    try:
        return _run_scorer(scorer, items)
    except (OSError, ValueError) as error:
        scorer.meteor_p.kill()
        stderr = scorer.meteor_p.stderr.read().decode(errors="replace")
        raise ComproError(f"the METEOR Java process failed; it requires 2 GB of memory. {stderr}") from error
    finally:
        # A failure leaves the lock held, and the scorer's destructor would deadlock on it.
        if scorer.lock.locked():
            scorer.lock.release()


def compute_spice(items: Sequence[TokenizedItem]) -> float:
    from pycocoevalcap.spice.get_stanford_models import JAR, SPICEDIR, SPICELIB
    from pycocoevalcap.spice.spice import Spice

    try:
        # The constructor prints its download progress, and standard output is reserved for the scores.
        with redirect_stdout(sys.stderr):
            scorer = Spice()
    except OSError as error:
        raise ComproError(
            f"SPICE requires Stanford CoreNLP 3.6.0, which could not be downloaded ({error}); "
            f"copy {JAR}.jar and {JAR}-models.jar to {SPICEDIR}/{SPICELIB}"
        ) from error
    try:
        return _run_scorer(scorer, items)
    except subprocess.CalledProcessError as error:
        raise ComproError("the SPICE Java process failed; it targets Java 8 and requires 8 GB of memory") from error


def _run_scorer(scorer: Any, items: Sequence[TokenizedItem]) -> float:
    """Return the corpus score of `items` from the pycocoevalcap `scorer`."""
    hypothesis_texts = {}
    reference_texts = {}
    for index, (hypothesis, references) in enumerate(items):
        hypothesis_texts[index] = [" ".join(hypothesis)]
        reference_texts[index] = [" ".join(reference) for reference in references]
    corpus_score, _ = scorer.compute_score(reference_texts, hypothesis_texts)
    return float(corpus_score)
