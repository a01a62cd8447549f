"""The similarity of captions to their images, and the order of finished beams by it."""

from itertools import chain, islice

from compro_cli.engine.beam_search import GenerationOutput
from compro_cli.extraction.similarity import SimilarityScorer
from compro_cli.signals.request import CaptionRequest

SIMILARITY_WEIGHT = 10.0  # Of the cosine, against a beam's mean log-probability per token.
_RERANKED_COUNT = 8  # The best beams of a row that are reranked. Each costs a pass of the text encoder.


def compute_similarities(
    captions: dict[int, list[str]], requests: dict[int, CaptionRequest], scorer: SimilarityScorer
) -> dict[int, list[float]]:
    """Return the cosine between each of a row's `captions` and its image. The dictionaries are by row index."""
    images = [requests[row_index].image for row_index, texts in captions.items() for _ in texts]
    similarities = iter(scorer.score_captions(images, list(chain.from_iterable(captions.values()))).tolist())
    return {row_index: list(islice(similarities, len(texts))) for row_index, texts in captions.items()}


def rerank_outputs(
    outputs: dict[int, GenerationOutput], requests: dict[int, CaptionRequest], scorer: SimilarityScorer
) -> dict[int, GenerationOutput]:
    """Return `outputs` with each row's best hypotheses in the order of their scores plus their weighted similarity."""
    captions = {
        row_index: [hypothesis.text for hypothesis in output.hypotheses[:_RERANKED_COUNT]]
        for row_index, output in outputs.items()
    }
    reranked_outputs = {}
    for row_index, similarities in compute_similarities(captions, requests, scorer).items():
        controls, hypotheses = outputs[row_index]
        pairs = sorted(
            zip(hypotheses, similarities, strict=False), key=lambda pair: -pair[0].score - SIMILARITY_WEIGHT * pair[1]
        )
        reranked = [hypothesis for hypothesis, _ in pairs]
        reranked_outputs[row_index] = GenerationOutput(controls, reranked + hypotheses[_RERANKED_COUNT:])
    return reranked_outputs
