"""Knowledge distillation: training on a teacher's captions and on its token probabilities.

A teacher's captions vary much less than the references, and its probabilities are more informative than its tokens.
A network for another size of GPT-2 therefore needs far fewer rows than in supervised training.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from compro_cli.engine.beam_search import GenerationOutput
from compro_cli.engine.engine import Engine
from compro_cli.engine.params import Search
from compro_cli.errors import ComproError
from compro_cli.models.checkpoint import Checkpoint
from compro_cli.signals.grounding import align_phrases_to_sets
from compro_cli.text.word_tokenizer import WordTokenizer
from compro_cli.training.batches import Batch, BatchBuilder
from compro_cli.training.config import TrainingConfig
from compro_cli.training.dataset import Example, split_caption
from compro_cli.training.device_features import DeviceFeatures
from compro_cli.training.frozen_gpt2 import FrozenGPT2
from compro_cli.training.losses import CaptionLoss, LossTerms, StepOutput


class Teacher:
    """A model that generates captions with `engine`, its own bundle, and computes their logits with `gpt2`.

    Its prompt lengths and its vocabulary may differ from the student's. Its network must be on the device of `gpt2`.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        engine: Engine,
        gpt2: FrozenGPT2,
        features: DeviceFeatures,
        student_token_ids: Tensor,
        tokenizer: WordTokenizer,
    ) -> None:
        self._engine = engine
        self._feature_matrix = features.matrix
        self._batch_builder = BatchBuilder(checkpoint.manifest.config, tokenizer, student_token_ids.tolist())
        self._caption_loss = CaptionLoss(checkpoint.network, student_token_ids, gpt2, features)
        self._unknown_token_mask = ~torch.isin(student_token_ids, checkpoint.vocabulary).to(gpt2.device)

    @torch.no_grad()
    def generate_targets(self, batch: Batch) -> tuple[list[Example], Tensor]:
        """Return the examples of `batch` with the teacher's captions, and the teacher's logits for their tokens.

        The logits have shape (token_count, student_softmax_size), and are -inf outside the teacher's vocabulary.
        """
        requests = [
            replace(request, image=replace(request.image, features=self._feature_matrix[request.image.features]))
            for request in batch.requests
        ]
        outputs: dict[int, GenerationOutput] = {}
        for batch_outputs in self._engine.generate_batches(requests, Search()):
            outputs |= batch_outputs
        examples = [_build_teacher_example(example, outputs[index]) for index, example in enumerate(batch.examples)]
        teacher_batch = self._batch_builder.build_batch(batch.requests, examples)
        logits = self._caption_loss.compute_batch_losses(teacher_batch).token_logits
        return examples, logits.masked_fill(self._unknown_token_mask, -torch.inf)


class DistillationMethod:
    """Minimizes a weighted sum of the cross-entropies with the teacher's tokens and with its token probabilities."""

    def __init__(
        self, caption_loss: CaptionLoss, config: TrainingConfig, teacher: Teacher, student_batch_builder: BatchBuilder
    ) -> None:
        self._caption_loss = caption_loss
        self._config = config
        self._teacher = teacher
        self._student_batch_builder = student_batch_builder

    def training_step(self, batch: Batch, rng: np.random.Generator) -> StepOutput:
        loss_terms = self._compute_losses(batch)
        return StepOutput(loss_terms.compute_supervised_loss(self._config), loss_terms.token_losses)

    def validation_step(self, batch: Batch, rng: np.random.Generator) -> Tensor:
        return self._compute_losses(batch).token_losses

    def _compute_losses(self, batch: Batch) -> LossTerms:
        teacher_examples, teacher_logits = self._teacher.generate_targets(batch)
        targets = self._student_batch_builder.build_targets(batch.inputs, teacher_examples)
        loss_terms = self._caption_loss.compute_batch_losses(batch._replace(targets=targets))
        soft_losses = functional.cross_entropy(loss_terms.token_logits, teacher_logits.softmax(dim=1), reduction="none")
        token_losses = loss_terms.token_losses.lerp(soft_losses, self._config.soft_target_weight)
        return loss_terms._replace(token_losses=token_losses)


def _build_teacher_example(example: Example, output: GenerationOutput) -> Example:
    """Return `example` with the caption of `output`, and with the phrases that the teacher's gate assigns to sets."""
    if not output.hypotheses:
        image_id = example.image.image_id
        raise ComproError(f"the teacher's logits are not finite for image_id {image_id!r}; check its features")
    best = output.hypotheses[0]
    spans = [] if best.gate_logits is None else align_phrases_to_sets(best.text, best.gate_logits)
    segments = split_caption(best.text, [(span.start, span.end) for span in spans], [span.set_index for span in spans])
    return replace(example, segments=segments)
