import numpy as np
import pytest

from compro_cli.engine.length_constraints import LengthConstraints
from compro_cli.engine.model_runner import DecoderOutput
from compro_cli.engine.params import Search
from compro_cli.engine.sampling import SamplingParams, TopKSampling
from compro_cli.engine.vocabulary import Vocabulary
from compro_cli.formats.manifests import LENGTH_LEVELS

ROW_COUNT = 2000
SAMPLE_COUNT = 5
TOKEN_PROBABILITIES = np.array([0.5, 0.2, 0.1])
EOS_PROBABILITY = 0.2


def build_decoder_output(beam_count):
    shape = (ROW_COUNT, beam_count, len(TOKEN_PROBABILITIES))
    return DecoderOutput(
        np.broadcast_to(np.log(TOKEN_PROBABILITIES), shape),
        np.broadcast_to(np.arange(len(TOKEN_PROBABILITIES)), shape),
        np.full(shape[:2], np.log(EOS_PROBABILITY)),
    )


@pytest.mark.parametrize("temperature", [1.0, 0.5])
def test_sampling_follows_tempered_distribution(temperature):
    constraints = LengthConstraints.from_controls([None] * ROW_COUNT, LENGTH_LEVELS["flickr"], Search())
    sampling_params = SamplingParams(SAMPLE_COUNT, temperature, np.random.default_rng(0))
    sampling = TopKSampling(constraints, Vocabulary([" dog", " cat", " kite"]), sampling_params)
    sampling.select_tokens(build_decoder_output(1))
    sampling.select_tokens(build_decoder_output(SAMPLE_COUNT))
    eos_index = len(TOKEN_PROBABILITIES)
    samples = np.array([[*sample, eos_index][:2] for row_samples in sampling.outputs for sample in row_samples])
    # EOS is not allowed before the first word.
    for step, eos_probability in enumerate([0, EOS_PROBABILITY]):
        weights = np.append(TOKEN_PROBABILITIES, eos_probability) ** (1 / temperature)
        frequencies = np.bincount(samples[:, step], minlength=len(weights)) / len(samples)
        np.testing.assert_allclose(frequencies, weights / weights.sum(), atol=0.015)
