"""AdamW with gradient clipping and a learning rate schedule."""

from collections import defaultdict

import torch
from torch import Tensor

from compro_cli.models.prompt_network import PromptNetwork
from compro_cli.progress import log
from compro_cli.training.config import TrainingConfig

_ADAM_BETA1 = 0.9
_MAX_GRADIENT_NORM = 1.0
_WARMUP_FRACTION = 0.03
# For "warm-hold-decay".
_WARMUP_STEP_COUNT = 150
_MAX_WARMUP_FRACTION = 0.1
_DECAY_FRACTION = 0.7


class ScheduledOptimizer(torch.optim.AdamW):
    """Uses the head learning rate for the gate, and weight decay only for linear layers' weights."""

    def __init__(self, network: PromptNetwork, config: TrainingConfig, total_step_count: int) -> None:
        decayed_parameters = {module.weight for module in network.modules() if isinstance(module, torch.nn.Linear)}
        gate_parameters = set(network.gate.parameters()) if network.gate else set()
        self._parameters = list(network.parameters())
        parameters_by_settings = defaultdict(list)
        for parameter in self._parameters:
            learning_rate = config.head_learning_rate if parameter in gate_parameters else config.learning_rate
            weight_decay = config.weight_decay if parameter in decayed_parameters else 0
            parameters_by_settings[learning_rate, weight_decay].append(parameter)
        parameter_groups = [
            {"params": parameters, "peak_lr": learning_rate, "weight_decay": weight_decay}
            for (learning_rate, weight_decay), parameters in parameters_by_settings.items()
        ]
        super().__init__(parameter_groups, betas=(_ADAM_BETA1, config.adam_beta2), fused=True)
        self._schedule = config.learning_rate_schedule
        self.total_step_count = total_step_count
        self._skipped_step_count = network.feature_mean.new_zeros(())

    def minimize_loss(self, loss: Tensor, step: int) -> None:
        """Update the weights, unless the gradient of `loss` is not finite. This does not wait for the device."""
        self.zero_grad()
        loss.backward()
        gradient_norm = torch.nn.utils.clip_grad_norm_(self._parameters, _MAX_GRADIENT_NORM, foreach=True)
        # The fused kernel skips the update if this attribute, through which GradScaler controls it, is 1.
        self.found_inf = (~gradient_norm.isfinite()).float()
        self._skipped_step_count += self.found_inf
        for parameter_group in self.param_groups:
            parameter_group["lr"] = parameter_group["peak_lr"] * self._compute_learning_rate_factor(step)
        self.step()

    def warn_about_skipped_steps(self) -> None:
        """Log the number of steps that were skipped since the last call, if any."""
        if self._skipped_step_count:
            log.warning("skipped %d steps, because their gradients were not finite", self._skipped_step_count)
            self._skipped_step_count.zero_()

    def _compute_learning_rate_factor(self, step: int) -> float:
        """Return the fraction of the peak learning rate. Warmup and decay are linear."""
        completed_fraction = (step + 0.5) / self.total_step_count
        match self._schedule:
            case "constant":
                return 1
            case "warm-decay":
                return min(completed_fraction / _WARMUP_FRACTION, (1 - completed_fraction) / (1 - _WARMUP_FRACTION))
            case "warm-hold-decay":
                warmup_step_count = min(_WARMUP_STEP_COUNT, _MAX_WARMUP_FRACTION * self.total_step_count)
                return min((step + 1) / warmup_step_count, 1, (1 - completed_fraction) / _DECAY_FRACTION)
